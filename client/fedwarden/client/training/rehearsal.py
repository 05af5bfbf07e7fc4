"""Trying a task before the run does: a training step, an evaluation, an export and a reload."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np
import safetensors.torch
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training import extra_state, loading
from fedwarden.client.training.adapter import state_dict
from fedwarden.client.training.loop import fit
from fedwarden.client.training.preparation import PreparedTask, prepare
from fedwarden.client.training.state import State, scratch_copy, storable
from fedwarden.client.training.task import Task
from fedwarden.client.training.user_code import users_code
from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import SetupError
from fedwarden.common.limits import max_metric_words


class _Enough(BaseException):
    """Stops a user's loop. It is no `Exception`, which such a loop may catch."""


def rehearsed(
    build: Callable[[], Task], charter: Charter, device: torch.device
) -> tuple[Task, list[str]]:
    """A task that nothing has been tried on, and what its user should know about it.

    Raises:
        SetupError: With every problem that a copy of it showed.
    """
    task = build()
    # A loop may hold an optimiser or a schedule, so only building it again gives a true copy.
    model = None if task.train else scratch_copy(task.model)
    if model is None:
        notes = _rehearse(prepare(task, device), charter)
        del task
        return build(), notes
    with users_code(f"moving the model to {device}"):
        original = task.model.to(device)
    with State(original).restored():  # The task's functions may close over it.
        notes = _rehearse(prepare(replace(task, model=model), device), charter)
    original.zero_grad()
    return task, notes


def _rehearse(prepared: PreparedTask, charter: Charter) -> list[str]:
    adapter, problems, notes = prepared.adapter, list[str](), list(prepared.notes)
    start, room = adapter.snapshot(), max_metric_words(len(charter.members))
    trials: list[Callable[[], object]] = [
        lambda: _train(prepared, start, charter),
        lambda: prepared.evaluator.measure(start),
        lambda: prepared.own_metrics and prepared.own_metrics.measure(room),
        lambda: _export_and_reload(prepared, start),
    ]
    for trial in trials:
        try:
            with adapter.state.restored(), users_code("rehearsing the task"):
                trial()
        except SetupError as error:
            problems.append(str(error))
        with suppress(Exception):  # The model may be one that every call of make_task returns.
            adapter.model.zero_grad()
            adapter.load(start)
    if len(problems := list(dict.fromkeys(problems))) > 1:
        raise SetupError("\n- ".join([f"the task has {len(problems)} problems:", *problems]))
    if problems:
        raise SetupError(problems[0])
    if prepared.inferred_loss and prepared.predictor and (unused := prepared.predictor.kind.unused):
        notes.append(
            f"the model is not given the batch's {', '.join(unused)}. To pass one, give forward a "
            "parameter of that name, or the Task a loss(model, batch)."
        )
    for name, why in prepared.own_metrics.averaged.items() if prepared.own_metrics else ():
        notes.append(
            f"the states of {name} {why}, so its pooled figure is a mean of the sites'. For a "
            "curve, give it up to a few hundred `thresholds`."
        )
    items = adapter.state.items()
    unstored = extra_state.unstored(items, extra_state.pack(items))
    return notes + [
        unstored.get(name)
        or f"{name} is no tensor, so it stays at this site. Export to a file named *.pt to have it."
        for name, value in items.items()
        if not torch.is_tensor(value)
    ]


def _train(prepared: PreparedTask, start: Checkpoint, charter: Charter) -> None:
    task, steps = prepared.task, count()

    def stop(*_: object) -> None:
        if next(steps):  # Only now, so that whatever follows a step has run once.
            raise _Enough

    with users_code("a training step"), register_optimizer_step_pre_hook(stop), suppress(_Enough):
        if task.train:
            task.train(task.model, 1)
        else:
            settings = charter.training.model_copy(update={"steps": 1})
            fit(task.model, prepared.data, settings, prepared.loss)
    update = prepared.adapter.change_since(start)
    for slot, span in start.layout.tensors:
        if not np.isfinite(update[span]).all():
            raise SetupError(
                f"one training step left NaN or an infinite change in {slot.names[0]}. Look for "
                "one in the data, or lower the learning rate. A buffer that starts infinite must "
                "be named in the task's `local`."
            )


def _export_and_reload(prepared: PreparedTask, start: Checkpoint) -> None:
    with users_code("exporting the model"):
        content = safetensors.torch.save(storable(state_dict(start)))
    with users_code("loading the exported model back"):
        frozen = prepared.adapter.frozen.names
        loading.load_state(prepared.adapter, safetensors.torch.load(content), optional=frozen)
