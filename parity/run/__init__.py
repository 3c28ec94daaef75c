"""Planning and executing the checks."""
