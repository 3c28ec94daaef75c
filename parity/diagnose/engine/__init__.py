"""Judging a target's network, and saying why it fails."""
