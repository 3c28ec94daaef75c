"""`parity repair` and `parity study`."""
