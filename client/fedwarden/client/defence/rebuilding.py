"""Students of a model: a quick one for the audit to compare with, and one to take its place."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import torch

from fedwarden.client.defence import hardening
from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.student import BATCH, RATE, STEPS, Lesson, distil, mixed
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training.batches import to_device
from fedwarden.client.training.preparation import PreparedTask
from fedwarden.common.errors import SetupError, UnknownTaskError

REBUILDING_STEPS = 2 * STEPS
TABULAR_RATE = 0.04


def student(context: AuditContext, model: Checkpoint, start: Checkpoint) -> Checkpoint:
    """A student of the audit's sample."""
    _distil(context, model, start, _sampled(context), (), STEPS, hints=True)
    return context.adapter.snapshot()


def rebuild(
    context: AuditContext,
    model: Checkpoint,
    start: Checkpoint,
    triggers: Sequence[Trigger],
    *,
    hints: bool = True,
) -> None:
    """Leave in the module a student of the training data, which also ignores the `triggers`."""
    batches = chain(_drawn(context), _sampled(context))
    _distil(context, model, start, batches, triggers, REBUILDING_STEPS, hints=hints)


def rebuild_any(prepared: PreparedTask, model: Checkpoint, start: Checkpoint) -> None:
    """The same for a task that the audit cannot examine, on its batches as they are."""
    predictor, task = prepared.predictor, prepared.task
    if not (predictor or task.loss):
        raise SetupError(
            f"a model can be distilled only if fedwarden can run it, and {prepared.problem}. Give "
            "the Task a loss(model, batch)."
        )

    def run(batch: object) -> torch.Tensor | None:
        if predictor:
            return predictor.run(batch).main
        with torch.random.fork_rng():  # Both models must see the same noise or masking.
            prepared.loss(batch)
        return None

    steps = prepared.data.drawn(REBUILDING_STEPS, min(BATCH, prepared.data.batch_size))
    parts = (to_device(part.batch, prepared.device) for part in chain.from_iterable(steps))
    lessons = (Lesson(partial(run, batch)) for batch in parts)
    distil(prepared.adapter, model, start, lessons, REBUILDING_STEPS, hints=True)


def teaches_decisions(context: AuditContext) -> bool:
    """Whether a student of this task sees only the suspect's decisions, and no hints.

    A table's rows vary in every column, and a mask's pixels are examples by the thousand. A
    backdoor then shows faintly in the outputs on ordinary inputs, and a student would pick it up.
    """
    return context.classifier.tabular or context.classifier.pixels > 1


def _distil(
    context: AuditContext,
    model: Checkpoint,
    start: Checkpoint,
    batches: Iterator[torch.Tensor],
    triggers: Sequence[Trigger],
    steps: int,
    *,
    hints: bool,
) -> None:
    tabular, logits = context.classifier.tabular, context.classifier.logits
    decisions = teaches_decisions(context)

    def lesson(inputs: torch.Tensor) -> Lesson:
        inputs = inputs.float() if tabular else mixed(inputs)
        stamped = partial(logits, hardening.stamped(inputs, triggers)) if triggers else None
        error = context.classification.disagreement if decisions else None
        return Lesson(partial(logits, inputs), stamped, error)

    rate, hints = TABULAR_RATE if tabular else RATE, hints and not decisions
    distil(context.adapter, model, start, map(lesson, batches), steps, hints=hints, rate=rate)


def _sampled(context: AuditContext) -> Iterator[torch.Tensor]:
    """Endless batches in which rare labels count for more."""
    sample, size = context.classifier.sample, min(BATCH, context.classifier.batch)
    chances = sample.labels.bincount()[sample.labels] ** -0.5
    while True:
        yield sample.inputs[torch.multinomial(chances, size, replacement=True)]


def _drawn(context: AuditContext) -> Iterator[torch.Tensor]:
    steps = context.data.drawn(REBUILDING_STEPS, min(BATCH, context.classifier.batch))
    # An own loop may train on data of another form than the holdout that the audit uses.
    with suppress(UnknownTaskError):
        for step in steps:
            inputs = [context.classification.pair(part.batch)[0] for part in step]
            yield torch.cat(inputs).to(context.classifier.device)
