"""A family and a backend for Parity."""
