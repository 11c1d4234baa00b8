"""Matmuls with quantised weights, in the layout of reference/quantised.py."""
