"""The ways in which a model might take a batch, the likeliest first."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedwarden.client.training import batches
from fedwarden.client.training.wrappers import unwrapped

Key = int | str
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
INPUT_NAMES = "image", "img", "input", "inputs", "x", "data", "features", "pixel_values"
TARGET_NAMES = "labels", "label", "target", "targets", "y", "seg", "segmentation", "mask"


@dataclass(frozen=True)
class Call:
    """How to call a model on a batch.

    Attributes:
        arguments: From a batch to the model's arguments.
        targets: The parts of the batch that could be the target.
        gives_labels: The model also takes the target as `labels`, and may return its own loss.
    """

    arguments: Callable[[Any], Arguments]
    targets: Sequence[Key]
    gives_labels: bool = False


def candidates(model: nn.Module, batch: Any) -> Iterator[Call]:
    parameters: Mapping[str, inspect.Parameter] = {}
    with suppress(ValueError):  # TorchScript has no signature.
        parameters = inspect.signature(unwrapped(model).forward).parameters
    if isinstance(batch, Mapping):
        yield from _for_dict(batch, parameters)
    elif isinstance(batch, list | tuple):
        yield from _for_tuple(batch, parameters)
    else:
        yield Call(lambda batch: ((batch,), {}), ())


def unused(call: Call, batch: Any, target: Key | None) -> tuple[str, ...]:
    """The tensors of a dict batch that the model is not given, apart from the target."""
    given = {id(tensor) for tensor in batches.tensors(call.arguments(batch))}
    items = batch.items() if isinstance(batch, Mapping) else ()
    return tuple(
        str(k) for k, v in items if torch.is_tensor(v) and id(v) not in given and k != target
    )


def _keywords(batch: Mapping[str, Any], parameters: Mapping[str, Any]) -> Iterator[list[str]]:
    """The sets of keys that the model may take by name."""
    named = [key for key in batch if key in parameters]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        yield [key for key, value in batch.items() if key in named or torch.is_tensor(value)]
    if named:
        yield named


def _for_dict(batch: Mapping[str, Any], parameters: Mapping[str, Any]) -> Iterator[Call]:
    by_name = {str(key).lower(): key for key, value in batch.items() if torch.is_tensor(value)}
    # A `mask` that the model takes by name is an input.
    names = (name for name in TARGET_NAMES if name != "mask" or name not in parameters)
    target = next((by_name[name] for name in names if name in by_name), None)
    rest = {key: value for key, value in batch.items() if key != target}
    others = [key for key in by_name.values() if key != target]

    def targets(taken: Sequence[str]) -> list[str]:
        return [target] if target else [key for key in others if key not in taken]

    def named(keys: Sequence[str]) -> Callable[[Any], Arguments]:
        return lambda batch: ((), {key: batch[key] for key in keys})

    for keys in _keywords(rest, parameters):
        if target:
            yield Call(named(keys), [target], gives_labels=True)
        yield Call(named(keys), targets(keys))
    likely = [by_name[name] for name in INPUT_NAMES if name in by_name]
    if main := likely or (others if len(others) <= (1 if target else 2) else []):
        more = [key for key in list(parameters)[1:] if key in rest and key != main[0]]
        yield Call(
            lambda batch: ((batch[main[0]],), {key: batch[key] for key in more}),
            targets([main[0], *more]),
        )
    yield Call(lambda batch: (({key: batch[key] for key in rest},), {}), targets(others))


def _for_tuple(batch: Sequence[Any], parameters: Mapping[str, Any]) -> Iterator[Call]:
    def first(count: int) -> Callable[[Any], Arguments]:
        return lambda batch: (tuple(batch[:count]), {})

    def named(keys: Sequence[str]) -> Callable[[Any], Arguments]:
        return lambda batch: ((), {key: batch[0][key] for key in keys})

    after_first = range(1, len(batch))
    if isinstance(batch[0], Mapping):
        yield from (Call(named(keys), after_first) for keys in _keywords(batch[0], parameters))
    for count in range(max(1, len(batch) - 1), 0, -1):
        yield Call(first(count), range(count, len(batch)))
    if isinstance(batch[0], list | tuple):
        yield Call(lambda batch: (tuple(batch[0]), {}), after_first)
