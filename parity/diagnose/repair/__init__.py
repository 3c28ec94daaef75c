"""Finding the cheapest low-precision model that stays within a given loss of accuracy."""
