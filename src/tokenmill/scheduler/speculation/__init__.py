"""Speculative decoding: who guesses the next tokens, which guesses are worth verifying, and what comes of them."""
