"""Taking inputs through the stages of a runtime, a folder of dumps or the user's code."""
