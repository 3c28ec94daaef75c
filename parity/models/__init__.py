"""The reference, the deployed file, and how their inputs and outputs relate."""
