"""A site's data as batches, whether the task gives a Dataset or a DataLoader."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    default_collate,
)

from fedwarden.client.training import batches
from fedwarden.client.training.user_code import users_code
from fedwarden.common.config.settings import Training
from fedwarden.common.errors import SetupError

# An evaluation batch holds at most this many examples and input values, to bound its memory.
BATCH_EXAMPLES, BATCH_VALUES = 256, 1 << 21
TOKEN_VALUES = 256  # What a token counts as, since a model widens each to a vector.
MAX_SHUFFLED = 1 << 22  # More examples than this are drawn with replacement, which needs no list.


class Part(NamedTuple):
    """A batch, and how many examples it holds."""

    batch: Any
    size: int


Step = list[Part]  # The examples of one gradient. It has several parts only if their shapes differ.


class Source:
    """The task's `data` or `holdout`, whichever `name` says."""

    def __init__(
        self, data: Any, collate: Callable[[list[Any]], Any] | None = None, name: str = "data"
    ) -> None:
        self.name, self._loader = name, data if isinstance(data, DataLoader) else None
        if self._loader is not None:
            own = self._loader.collate_fn
            collate = collate or (None if own is default_collate else own)
            # A loader can read only part of its dataset, as when one is split by a sampler.
            indices = getattr(data.sampler, "indices", None)
            data = data.dataset if indices is None else Subset(data.dataset, indices)
        self._data, self._collate = data, collate
        self._stream = isinstance(data, IterableDataset)
        if isinstance(data, tuple) and len(data) == 2 and hasattr(data[0], "shape"):
            raise SetupError(f"the task's {name} is a pair of arrays; use TensorDataset(x, y)")
        with users_code(f"counting the {name}"):
            readable = isinstance(data, Sized) and (self._stream or hasattr(data, "__getitem__"))
            self.size = len(data) if readable else 0
        if not self.size:
            raise SetupError(
                f"the task's {name} must be a Dataset with a length, or a DataLoader of one, and "
                "not empty"
            )

    @cached_property
    def example_values(self) -> int:
        """About how many numbers one example has."""
        (first, size), *_ = next(self.shuffled(1))
        found = list(batches.tensors(first))
        tokens = not any(tensor.is_floating_point() for tensor in found)
        return max(1, sum(t.numel() for t in found) // size) * (TOKEN_VALUES if tokens else 1)

    @property
    def batch_size(self) -> int:
        """How many examples to evaluate at a time."""
        return max(1, min(BATCH_EXAMPLES, BATCH_VALUES // self.example_values))

    def shuffled(self, size: int) -> Iterator[Step]:
        """The examples, `size` at a time, in a random order that is the same on every start."""
        generator = torch.Generator().manual_seed(0)
        if self._stream or self._batched:
            steps = iter(self.in_order(size))
        else:
            if self.size <= MAX_SHUFFLED:
                order = torch.randperm(self.size, generator=generator)
            else:
                order = torch.randint(self.size, (MAX_SHUFFLED,), generator=generator)
            chosen = (Subset(self._data, indices.tolist()) for indices in order.split(size))
            steps = chain.from_iterable(self._read(subset, size) for subset in chosen)
        for start in range(0, self.size, size):
            with users_code(f"reading the {self.name}"), torch.random.fork_rng([]):
                torch.default_generator.manual_seed(start)  # For random transforms.
                step = next(steps, None)
            if not step:
                return
            yield step

    def in_order(self, size: int) -> Iterable[Step]:
        """Every example. A DataLoader keeps its own batch size and workers."""
        if self._loader is None:
            return self._read(self._data, size)
        return ([Part(batch, _length(batch))] for batch in self._loader)

    def for_training(self, settings: Training) -> Iterator[Step]:
        """One round's steps."""
        size = settings.batch_size

        def epoch() -> Iterable[Step]:
            if self._loader is not None:
                return self.in_order(size)
            # BatchNorm cannot train on a last batch of one.
            drop_last = self.size > 1 and self.size % size == 1
            sampler = None if self._stream else RandomSampler(self._data, self.size > MAX_SHUFFLED)
            return self._read(self._data, size, sampler=sampler, drop_last=drop_last)

        # Each epoch has a step at least, so there are never more epochs than steps.
        steps = chain.from_iterable(epoch() for _ in range(settings.steps or settings.epochs))
        return islice(steps, settings.steps or None)

    def drawn(self, count: int, size: int) -> Iterable[Step]:
        """`count` steps of examples drawn at random."""
        if self._stream or self._batched:
            return islice(chain.from_iterable(map(self.in_order, repeat(size, count))), count)
        sampler = RandomSampler(self._data, replacement=True, num_samples=count * size)
        return self._read(self._data, size, sampler=sampler)

    @property
    def _batched(self) -> bool:
        """Whether the dataset's items are batches already."""
        return self._loader is not None and self._loader.batch_sampler is None

    def _read(self, data: Any, size: int, **options: Any) -> Iterable[Step]:
        return DataLoader(data, size, collate_fn=self._step, **options)

    def _step(self, items: list[Any]) -> Step:
        if self._collate:
            return [Part(self._collate(items), len(items))]
        if isinstance(items[0], Mapping):  # As a tokeniser returns them.
            items = [{key: _as_tensor(value) for key, value in item.items()} for item in items]
        try:
            return [Part(default_collate(items), len(items))]
        except RuntimeError:
            # Padding would change what the model sees, so examples of one shape go together.
            groups: dict[str, list[Any]] = {}
            for item in items:
                groups.setdefault(batches.outline(default_collate([item])), []).append(item)
            return [Part(default_collate(group), len(group)) for group in groups.values()]


def _as_tensor(value: Any) -> Any:
    numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
    return torch.tensor(value) if numbers else value


def _length(batch: Any) -> int:
    return next((len(tensor) for tensor in batches.tensors(batch) if tensor.ndim), 1)
