"""Reading and writing images, dumps, labels and results."""
