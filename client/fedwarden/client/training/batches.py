"""Batches of any form: tensors within tuples, lists and dicts, or objects that have a `to`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors(part)


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(part, device) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [to_device(part, device) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def outline(batch: Any) -> str:
    """Its form, for a message. It shows no value."""
    if isinstance(batch, torch.Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{key}: {outline(part)}" for key, part in batch.items()) + "}"
    if isinstance(batch, list | tuple) and any(True for _ in tensors(batch)):
        return f"({', '.join(map(outline, batch))})"
    return type(batch).__name__
