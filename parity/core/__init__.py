"""Types and errors that every other package shares. Nothing here imports a runtime."""
