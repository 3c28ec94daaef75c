"""Naming the cause of a failure, proving it and repairing it."""
