"""The user's own dumps and code as targets."""
