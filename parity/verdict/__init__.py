"""Every limit, and the one function that turns measurements into a status."""
