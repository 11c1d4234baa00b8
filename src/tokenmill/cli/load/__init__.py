"""The load generator behind `tokenmill bench serve`. It works with any server that has OpenAI's API."""
