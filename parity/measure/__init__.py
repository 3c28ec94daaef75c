"""Figures for each input, stage and layer. Nothing here holds a status."""
