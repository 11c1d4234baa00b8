"""Each API's requests into the engine's, and its outputs into that API's replies."""
