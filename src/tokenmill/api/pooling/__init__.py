"""Embeddings, classes and scores: from inputs to jobs, and from their updates to outputs."""
