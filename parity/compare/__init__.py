"""Measuring differences. Measurements hold no verdict."""
