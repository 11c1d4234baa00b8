"""The HTTP front: OpenAI's API over an engine in a child process. Nothing here imports torch."""
