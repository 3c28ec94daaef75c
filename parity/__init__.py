"""Parity tells you why a model is worse in production than in PyTorch."""

__version__ = "0.1.0"
