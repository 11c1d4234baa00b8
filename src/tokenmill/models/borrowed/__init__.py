"""A decoder that has no family here: transformers' own layers, on our matrices, attention and cache."""
