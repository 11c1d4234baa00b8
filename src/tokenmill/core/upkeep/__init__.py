"""What is done to an engine between jobs: replacing its weights, and sleep."""
