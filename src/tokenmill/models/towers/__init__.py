"""Vision towers: transformers' modules, which turn an image into the embeddings of its tokens."""
