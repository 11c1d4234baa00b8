"""The routes of a model that pools: embeddings, classes and scores."""
