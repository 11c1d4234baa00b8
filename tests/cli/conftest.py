from tests.api.scripted import engine, model

__all__ = ["engine", "model"]
