"""Each command, from a job to its results."""
