"""The step loop, and the start-up that builds what it drives."""
