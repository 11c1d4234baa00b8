"""Quantised checkpoints, and quantising on load. Every format is read into kernels.quantised.Quantised."""
