"""What a client works out about a task at start-up: its kind, its layers and its metrics."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from fedwarden.client.training import kinds, layers, sampling
from fedwarden.client.training.adapter import ModelAdapter, buffers_restored
from fedwarden.client.training.classification import CrossEntropy
from fedwarden.client.training.loop import Loss
from fedwarden.client.training.metrics import Evaluator
from fedwarden.client.training.task import Task
from fedwarden.common.errors import SetupError, UnknownTaskError

SAMPLE_SIZE = 256  # Examples that each round is checked on. A smaller holdout is too noisy for it.


@dataclass(frozen=True)
class PreparedTask:
    """A task on its device.

    Attributes:
        kind: None if it could not be recognised. The task can still train with its own loop.
        problem: Then, why not.
        sources: The data that checks draw their examples from, the best first.
    """

    task: Task
    device: torch.device
    adapter: ModelAdapter
    kind: kinds.TaskKind | None
    problem: SetupError | None
    evaluator: Evaluator
    sources: list[Dataset[Any]]

    @property
    def loss(self) -> Loss:
        """What the default loop minimises."""
        return self.kind.loss if self.kind else CrossEntropy(self.task.model)


def prepare(task: Task, device: torch.device) -> PreparedTask:
    """Move a task's model to `device`, and try it on some of the data."""
    with buffers_restored(task.model):
        return _prepare(task, device)


def _prepare(task: Task, device: torch.device) -> PreparedTask:
    model, kind, called, sample = task.model.to(device), None, [], []
    problem: SetupError | None = None
    sources = [task.data]
    if task.holdout is not None:
        large = len(task.holdout) >= SAMPLE_SIZE  # type: ignore[arg-type]
        sources.insert(0 if large else 1, task.holdout)
    try:
        sample = next(sampling.shuffled(sources[0], SAMPLE_SIZE))
        examples = sampling.collate(sample)
        # If the model does not take a batch's first part, its layers stay in the declared order.
        with suppress(Exception):
            called = layers.call_order(model, examples[0][:2].to(device))
        kind = kinds.recognise(model, examples)
    except UnknownTaskError as error:
        problem = error
    except SetupError as error:
        problem = _misfit("data" if sources[0] is task.data else "holdout", error)
    labels = kind.labels if kind else None
    layout = layers.infer_layout(model, called, labels, head=task.head, layers=task.layers)
    adapter = ModelAdapter(model, layout)
    evaluator = Evaluator(adapter, kind, sample, task.holdout)
    if sources[0] is task.data:  # Nothing has read the holdout yet.
        try:
            evaluator.on_holdout()
        except SetupError as error:
            raise _misfit("holdout", error) from None
    return PreparedTask(task, device, adapter, kind, problem, evaluator, sources)


def _misfit(part: str, error: SetupError) -> SetupError:
    return SetupError(f"the task's {part} does not fit its model: {error}")
