"""Judging one stage, or a span of them, over all the images."""
