"""Batch jobs: a file of requests through the server's routes, with no HTTP. Start reading in `job.py`."""
