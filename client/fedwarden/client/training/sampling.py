"""Reading a site's data in a random order that is the same on every start."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from fedwarden.client.training.user_code import users_code


def shuffled(data: Dataset[Any], size: int) -> Iterator[list[Any]]:
    """Every item of `data`, `size` at a time."""
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))  # type: ignore[arg-type]
    for start in range(0, len(order), size):
        chosen = Subset(data, order[start : start + size].tolist())
        with users_code("reading the data"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(start)  # For random transforms.
            items = next(iter(DataLoader(chosen, size, collate_fn=list)))
        yield items


def collate(items: list[Any]) -> Any:
    with users_code("reading the data"):
        return default_collate(items)
