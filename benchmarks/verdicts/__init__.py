"""How often the verdict on a few unlabelled inputs is wrong."""
