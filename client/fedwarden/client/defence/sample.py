"""The examples that a site audits with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn

from fedwarden.client.training.classification import Classification
from fedwarden.client.training.sources import Source, Step
from fedwarden.client.training.user_code import users_code
from fedwarden.common.errors import SetupError

SAMPLE_SIZE = 512
RARE_QUOTA = 16  # Examples that a label is topped up to: half to invert on, and half to judge by.
# The search for rare labels reads at most this many examples, and this many input values.
MAX_SEARCHED_EXAMPLES, MAX_SEARCHED_VALUES = 200_000, 1 << 32


@dataclass(frozen=True)
class Sample:
    inputs: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | torch.Tensor) -> Sample:
        return Sample(self.inputs[index], self.labels[index])


def draw(sources: Sequence[Source], kind: Classification, device: torch.device) -> Sample:
    """A random sample of the first source, topped up from all of them with the labels it lacks.

    An outcome that one patient in a hundred has would otherwise be too rare to audit for.
    """
    steps, labels = sources[0].shuffled(SAMPLE_SIZE), kind.labels
    first = _joined(next(steps), kind)
    rest = [steps, *(source.shuffled(SAMPLE_SIZE) for source in sources[1:])]
    batches = chain.from_iterable(_while_like(source, kind) for source in rest)
    parts = [first[_known(first, labels)]]
    # With very many labels the quota shrinks, and the top-up never outgrows the sample.
    quota, room = max(1, min(RARE_QUOTA, SAMPLE_SIZE // 2 // labels)), SAMPLE_SIZE
    lacking = (quota - parts[0].labels.bincount(minlength=labels)).clamp(min=0)
    unread = min(MAX_SEARCHED_EXAMPLES, MAX_SEARCHED_VALUES // first.inputs[0].numel())
    while lacking.any() and room and unread > 0 and (batch := next(batches, None)):
        unread, batch = unread - len(batch), batch[_known(batch, labels)]
        parts.append(rare := batch[_ranks(batch.labels) < lacking[batch.labels]][:room])
        lacking -= rare.labels.bincount(minlength=labels)
        room -= len(rare)
    inputs, numbers = torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts])
    return Sample(inputs.to(device), numbers.to(device))


def halves(sample: Sample) -> tuple[Sample, Sample]:
    """Examples to invert on, and examples to judge by.

    Each label is shared evenly. In the second half the labels take turns, so that any first few
    examples of it are balanced.
    """
    order = sample.labels.argsort(stable=True)
    judging = sample[order[1::2]]
    return sample[order[::2]], judging[_ranks(judging.labels).argsort(stable=True)]


def _joined(step: Step, kind: Classification) -> Sample:
    return Sample(*map(torch.cat, zip(*(kind.pair(part.batch) for part in step), strict=True)))


def _while_like(steps: Iterator[Step], kind: Classification) -> Iterator[Sample]:
    """A source's batches, if they are of the same form. An own loop may train on any other."""
    with suppress(SetupError), users_code("reading the data"):
        for step in steps:
            yield _joined(step, kind)


def _known(sample: Sample, labels: int) -> torch.Tensor:
    return (sample.labels >= 0) & (sample.labels < labels)


def _ranks(labels: torch.Tensor) -> torch.Tensor:
    """For each example, how many before it have the same label."""
    if not len(labels):
        return labels
    return nn.functional.one_hot(labels).cumsum(0).gather(1, labels[:, None])[:, 0] - 1
