"""Cutting a graph down to the part that a runtime gets wrong."""
