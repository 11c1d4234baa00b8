"""Options, hub files, and the shapes of the model families. Nothing here imports torch."""
