"""Working out what kind of task a model and its data make: how to call it, and with which loss."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fedwarden.client.model.quality import Quality
from fedwarden.client.training import batches, calls, objectives
from fedwarden.client.training.logits import Logits, are_probabilities
from fedwarden.client.training.objectives import Objective, YesOrNo
from fedwarden.client.training.outputs import Outputs, is_squashed
from fedwarden.client.training.user_code import USERS_FAILURES, describe_failure
from fedwarden.common.errors import SetupError, UnknownTaskError

AUXILIARY_WEIGHT = 0.3  # As in GoogLeNet.
_NEAREST_CERTAINTY = 1e-7  # Keeps a probability's logit finite in float32.


@dataclass(frozen=True)
class Kind:
    """What start-up has inferred.

    Attributes:
        target: Its place in a batch.
        objective: None if only the model's own loss is known.
        sigmoid: The values of the model's `training` flag at which it gives probabilities.
        softmax: Whether those add up to one in evaluation.
        unused: The tensors of a dict batch that are neither an input nor the target.
    """

    call: calls.Call
    target: calls.Key | None
    objective: Objective | None
    own_loss: bool
    sigmoid: frozenset[bool]
    softmax: bool = False
    unused: tuple[str, ...] = ()

    @property
    def loss_name(self) -> str:
        return (
            self.objective.name if self.objective and not self.own_loss else "the model's own loss"
        )


class Predictor:
    """A model, run on batches of its kind of task."""

    def __init__(self, model: nn.Module, kind: Kind) -> None:
        self.model, self.kind = model, kind
        axis = kind.objective.softmax_axis if kind.objective else None
        self._logits = Logits(model, axis, softmax=kind.softmax)
        self._narrows = all(p.dtype != torch.float64 for p in model.parameters())

    def arguments(self, batch: Any) -> calls.Arguments:
        """The model's inputs. NumPy's float64 is narrowed, unless the model works in it."""
        args, kwargs = self.kind.call.arguments(batch)
        return tuple(map(self._narrow, args)), {k: self._narrow(v) for k, v in kwargs.items()}

    def outputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Outputs:
        outputs, kind = self._logits.outputs(*args, **kwargs), self.kind
        if isinstance(kind.objective, YesOrNo) and self.model.training in kind.sigmoid:
            predictions = (outputs.main, *outputs.auxiliary)
            main, *rest = (
                p.float().logit(_NEAREST_CERTAINTY) for p in predictions if p is not None
            )
            return Outputs(main, tuple(rest), outputs.loss)
        return outputs

    def run(self, batch: Any) -> Outputs:
        args, kwargs = self.arguments(batch)
        labels = {"labels": batch[self.kind.target]} if self.kind.call.gives_labels else {}
        return self.outputs(args, kwargs | labels)

    def loss(self, batch: Any) -> torch.Tensor:
        outputs, objective = self.run(batch), self.kind.objective
        if outputs.loss is not None:
            return outputs.loss.mean()
        assert objective
        assert outputs.main is not None
        target = batch[self.kind.target]
        loss = objective.loss(outputs.main, target)
        for auxiliary in outputs.auxiliary:
            loss = loss + AUXILIARY_WEIGHT * objective.loss(auxiliary, target)
        return loss

    def quality(self, batch: Any, size: int) -> Quality:
        outputs, objective, quality = self.run(batch), self.kind.objective, Quality(0, size)
        if objective and outputs.main is not None:
            quality = objective.quality(outputs.main.float().contiguous(), batch[self.kind.target])
        return quality if outputs.loss is None else quality.with_loss(float(outputs.loss.mean()))

    def _narrow(self, value: Any) -> Any:
        wide = isinstance(value, torch.Tensor) and value.dtype == torch.float64
        return value.float() if wide and self._narrows else value


def recognise(model: nn.Module, probe: Any, sample: Sequence[Any]) -> Kind:
    """Find the first call that works on `probe`, and the loss that fits what it returns.

    Args:
        model: A copy, since this runs it in both modes.
        probe: A batch of a few examples, on the model's device.
        sample: Batches of more, whose targets tell one loss from another.

    Raises:
        UnknownTaskError: It cannot tell.
        SetupError: The data does not fit the model.
    """
    failures = []
    for call in calls.candidates(model, probe):
        raw = Predictor(model, Kind(call, next(iter(call.targets), None), None, False, frozenset()))
        try:
            model.eval()
            outputs = raw.run(probe)
        except USERS_FAILURES as error:
            failures.append(error)
            continue
        kind = _kind(raw, outputs, probe, sample)
        return replace(kind, unused=calls.unused(call, probe, kind.target))
    # A call with the wrong arguments says less about the model than one that got into it.
    failure = next((error for error in failures if not isinstance(error, TypeError)), failures[0])
    raise UnknownTaskError(
        f"running the model on a batch of the form {batches.outline(probe)} failed: "
        f"{describe_failure(failure)}"
    )


def _kind(raw: Predictor, outputs: Outputs, probe: Any, sample: Sequence[Any]) -> Kind:
    call, main, own_loss = raw.kind.call, outputs.main, outputs.loss is not None
    modes = dict.fromkeys((False, True), main is not None and is_squashed(main))
    with suppress(Exception):  # BatchNorm cannot train on one example.
        raw.model.train()
        trained = raw.run(probe).main
        modes[True] = trained is not None and is_squashed(trained)
    sigmoid = frozenset(mode for mode in modes if modes[mode])
    apart = bool(sigmoid) and main is not None and not are_probabilities(main, 1)
    fits, misfits = dict[calls.Key, Objective](), list[SetupError]()
    for key in call.targets if main is not None and main.is_floating_point() else ():
        assert main is not None
        if not torch.is_tensor(probe[key]) or not probe[key].ndim:
            continue
        alike = [batch[key] for batch in sample if batch[key].shape[1:] == probe[key].shape[1:]]
        targets = torch.cat([probe[key].cpu(), *alike])
        for objective in objectives.OBJECTIVES:
            try:
                fits[key] = objective(main.detach(), targets, apart)
            except UnknownTaskError:
                continue
            except SetupError as error:
                misfits.append(error)
            break
    target, found = next(iter(fits.items())) if len(fits) == 1 else (raw.kind.target, None)
    if own_loss:  # A language model shifts its targets, so only a plain classifier is scored too.
        return Kind(call, target, found if found and found.labels else None, True, sigmoid)
    if found:
        axis = found.softmax_axis
        softmax = main is not None and axis is not None and are_probabilities(main, axis)
        return Kind(call, target, found, False, sigmoid, softmax)
    if misfits and len(call.targets) == 1:
        raise misfits[0]
    returned = "no prediction that stands out" if main is None else batches.outline(main)
    raise UnknownTaskError(
        f"a batch has the form {batches.outline(probe)}, and the model returns {returned}"
    )
