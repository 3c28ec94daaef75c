"""What an engine's outputs alone tell of its precision, its faulty layer and its quantisation recipe."""
