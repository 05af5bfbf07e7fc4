"""A client: trains on its own data, checks every model, and votes."""

from fedwarden.client.training.task import Task

__all__ = ["Task"]
