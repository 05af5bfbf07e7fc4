"""What a client works out about a task at start-up: its kind, its layers and its metrics."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import nn

from fedwarden.client.model.quality import Quality
from fedwarden.client.training import kinds, layers
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.client.training.batches import to_device
from fedwarden.client.training.kinds import Predictor
from fedwarden.client.training.loop import Loss
from fedwarden.client.training.metrics import Evaluator, Score
from fedwarden.client.training.own_metrics import OwnMetrics
from fedwarden.client.training.seeds import seeded
from fedwarden.client.training.sources import Source
from fedwarden.client.training.state import State, scratch_copy
from fedwarden.client.training.task import Task
from fedwarden.client.training.user_code import USERS_FAILURES, users_code
from fedwarden.client.training.wrappers import plainly
from fedwarden.common.errors import SetupError

SAMPLE_SIZE = 256  # Examples that each round is checked on. A smaller holdout is too noisy for it.
SAMPLE_BATCHES = 16  # Of large examples it has fewer, to bound its memory.
PROBE_SIZE = 2


@dataclass(frozen=True)
class PreparedTask:
    """A task on its device.

    Attributes:
        predictor: None if its kind could not be recognised. It can still train with its own loss.
        problem: Then, why not.
        sources: The data that checks draw their examples from, the best first.
    """

    task: Task
    device: torch.device
    adapter: ModelAdapter
    predictor: Predictor | None
    problem: SetupError | None
    evaluator: Evaluator
    data: Source
    sources: list[Source]
    own_metrics: OwnMetrics | None = None
    notes: tuple[str, ...] = ()

    @property
    def inferred_loss(self) -> str:
        """The name of the default loop's loss, if fedwarden chose it."""
        chosen = self.predictor and not (self.task.train or self.task.loss)
        return self.predictor.kind.loss_name if self.predictor and chosen else ""

    @property
    def loss(self) -> Loss:
        """What the default loop minimises."""
        if self.task.loss:
            return partial(_own_loss, self.task)
        if not self.predictor:
            raise SetupError(
                f"the default loop cannot tell how to train this task: {self.problem}. Mend that, "
                "or give the Task a loss(model, batch)."
            )
        return self.predictor.loss


def prepare(task: Task, device: torch.device) -> PreparedTask:
    """Move a task's model to `device`, and try a copy of it on some of the data."""
    data = Source(task.data, task.collate)
    holdout = None if task.holdout is None else Source(task.holdout, task.collate, "holdout")
    prepared = _prepare(task, device, data, holdout)
    # A model that trains on patches may need the task's own sliding window for a whole volume.
    if task.evaluate and holdout and (why := prepared.problem or _fails(prepared)):
        without = _prepare(task, device, data, None)
        if not (prepared.problem and without.problem):
            note = f"only the task's evaluate uses the holdout, since {why}"
            prepared = replace(without, notes=(note,))
    own = task.evaluate and OwnMetrics(task.model, task.evaluate, (holdout or data).size)
    return replace(prepared, own_metrics=own)


def _fails(prepared: PreparedTask) -> SetupError | None:
    try:
        with prepared.adapter.state.restored(), plainly(prepared.task.model):
            prepared.evaluator.try_holdout()
    except SetupError as error:
        return error
    return None


def _prepare(
    task: Task, device: torch.device, data: Source, holdout: Source | None
) -> PreparedTask:
    sources = [data]
    if holdout:
        sources.insert(0 if holdout.size >= SAMPLE_SIZE else 1, holdout)
    with users_code(f"moving the model to {device}"):
        model = task.model.to(device)
    predictor, problem, sample, called, scores = None, None, [], list[str](), False
    try:
        size = sources[0].batch_size
        sample = list(
            islice(sources[0].shuffled(size), min(SAMPLE_BATCHES, -(-SAMPLE_SIZE // size)))
        )
        probe = to_device(next(sources[0].shuffled(PROBE_SIZE))[0].batch, device)
        with seeded(device, "probe"), plainly(model):
            _materialise(task, probe)
            copy = model if (scratch := scratch_copy(model)) is None else scratch
            with (
                State(model).restored(),  # The task's loss may close over it.
                State(copy).restored(),
                plainly(copy),
                layers.call_order(copy) as called,
            ):
                scores = _gives_a_loss(task, copy, probe)
                kind = kinds.recognise(copy, probe, [part.batch for part in chain(*sample)])
        predictor = Predictor(model, kind)
    except SetupError as error:
        problem = error
    objective = predictor and predictor.kind.objective
    layout = layers.infer_layout(task, called, objective.labels if objective else None)
    adapter, score = ModelAdapter(model, layout), _score(task, predictor, own_loss=scores)
    has_accuracy = bool(objective and objective.has_accuracy)
    evaluator = Evaluator(adapter, device, score, sample, holdout, has_accuracy=has_accuracy)
    return PreparedTask(task, device, adapter, predictor, problem, evaluator, data, sources)


def _materialise(task: Task, probe: Any) -> None:
    """Lazy modules get their weights from a first batch."""
    if any(map(nn.parameter.is_lazy, task.model.parameters())):
        with State(task.model).restored(), suppress(SetupError):
            if not _gives_a_loss(task, task.model, probe):
                kinds.recognise(task.model, probe, [])


def _gives_a_loss(task: Task, model: nn.Module, probe: Any) -> bool:
    """Whether the task's own loss works in evaluation. A detector's, for one, does not."""
    if task.loss:
        with suppress(*USERS_FAILURES), torch.no_grad():
            return task.loss(model.eval(), probe).numel() == 1
    return False


def _own_loss(task: Task, batch: Any) -> torch.Tensor:
    assert task.loss
    value = task.loss(task.model, batch)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        got = f"the shape {list(value.shape)}" if torch.is_tensor(value) else type(value).__name__
        raise SetupError(f"the task's loss must return one number as a tensor, not {got}")
    return value


def _score(task: Task, predictor: Predictor | None, *, own_loss: bool) -> Score | None:
    if not own_loss:
        return predictor.quality if predictor else None
    objective = predictor and predictor.kind.objective

    def score(batch: Any, size: int) -> Quality:
        counts = predictor and objective and objective.has_accuracy
        quality = predictor.quality(batch, size) if predictor and counts else Quality(0, size)
        return quality.with_loss(float(_own_loss(task, batch)))

    return score
