"""Beam search: `search.py` chooses the tokens, and `scheduler.py` runs each beam as a request."""
