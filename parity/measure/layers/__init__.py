"""Comparing a target with the reference layer by layer."""
