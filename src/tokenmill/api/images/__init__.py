"""Pictures in prompts: each becomes tokens, and the pixels that a vision tower takes."""
