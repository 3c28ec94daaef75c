"""The reference model, its weights and its inputs."""
