"""Accuracy against labels or against the reference, its uncertainty, and the gate's decision."""
