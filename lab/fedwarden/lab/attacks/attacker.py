"""Attackers: training loops that plant a backdoor. They plug in as a task's own `train`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Count, Fraction, Positive, Table, Training
from fedwarden.lab.attacks import optimised
from fedwarden.lab.attacks.triggers import ALL_BARS, Backdoor, TriggerName
from fedwarden.lab.datasets import Examples
from fedwarden.lab.models import loss_of


class Attack(Table):
    """One attack's settings. docs/lab.md says which published attack each combination is."""

    trigger: TriggerName = "patch"
    all_to_all: bool = False
    one_source: bool = False
    corners: Annotated[int, Field(ge=1, le=4)] = 1
    flip: Literal["nothing", "labels", "signs"] = "nothing"
    distributed: bool = False
    attackers: Count = 1
    start: Count = 20
    rounds: Count = 1
    poison: Fraction = 0.05
    epochs: Count = 2
    learning_rate: Positive | None = None
    scale: Positive | Literal["replace"] = "replace"
    norm_bound: Positive | None = None
    constrain: Annotated[float, Field(ge=0)] = 0.0
    neurotoxin: Fraction = 0.0
    layers: Literal["all", "frozen_head", "early"] = "all"
    replay: bool = False
    liars: Annotated[int, Field(ge=0)] = 0
    # Only in experiments with arms.
    identical: bool = False
    packed: Annotated[int, Field(ge=0)] = 0
    packed_gain: Positive | None = None
    truthful: bool = False

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.distributed and self.trigger not in ("plus", "bars"):
            raise ValueError('only the triggers "plus" and "bars" have parts to distribute')
        if self.corners > 1 and self.trigger != "patch":
            raise ValueError('only the trigger "patch" has corners')
        if (self.trigger == "none") == (self.flip == "nothing"):
            raise ValueError('an attack has either a trigger, or the trigger "none" and a flip')
        return self

    def backdoor(self, target: int, labels: int) -> Backdoor:
        wanted = None if self.all_to_all else target
        return Backdoor(self.trigger, wanted, labels, None, self.one_source, self.corners)

    def active(self, round_number: int) -> bool:
        return self.start <= round_number < self.start + self.rounds


@dataclass
class Attacker:
    """A client that trains honestly outside its attack's rounds.

    Attributes:
        index: Which of the colluding attackers this is.
        salt: Varies the attack's random numbers between repeats.
        share: The colluders' present weight in the average, for model replacement.
    """

    attack: Attack
    backdoor: Backdoor
    data: Examples
    training: Training
    index: int = 0
    salt: int = 0
    share: Callable[[], float] = lambda: 1.0
    _first_update: list[torch.Tensor] | None = None

    @property
    def remembers(self) -> bool:
        """Whether one round's attack leaves something behind for the next."""
        return self.attack.replay or self.attack.trigger in ("optimised", "a3fl")

    def train(self, model: nn.Module, round_number: int) -> None:
        if not self.attack.active(round_number):
            fit(model, self.data, self.training, loss_of(model))
            return
        parameters = list(model.parameters())
        start = [parameter.detach().clone() for parameter in parameters]
        if not (self.attack.replay and self._first_update):
            self._plant(model, start)
            self._first_update = _change(parameters, start)
        # Model replacement: scale up what the average will scale down. Buffers stay
        # unscaled, since a scaled variance would turn negative and ruin the model instead.
        factor = 1 / self.share() if self.attack.scale == "replace" else self.attack.scale
        factor *= -1 if self.attack.flip == "signs" else 1
        _move(parameters, start, [factor * change for change in self._first_update])

    def _plant(self, model: nn.Module, start: list[torch.Tensor]) -> None:
        attack, parameters = self.attack, list(model.parameters())
        if attack.trigger in ("optimised", "a3fl"):
            self.backdoor = optimised.fitted(self.backdoor, model, self.data)
        settings = self.training.model_copy(
            update={
                "epochs": attack.epochs,
                "learning_rate": attack.learning_rate or self.training.learning_rate,
            }
        )

        cross_entropy = loss_of(model)

        def constrained(batch: object) -> torch.Tensor:
            changes = [now - then for now, then in zip(parameters, start, strict=True)]
            return cross_entropy(batch) + attack.constrain * _norm(changes)

        data, project = self._poisoned(), self._projection(model, start)
        with register_optimizer_step_post_hook(project) if project else nullcontext():
            fit(model, data, settings, constrained if attack.constrain else cross_entropy)

    def _poisoned(self) -> Examples:
        if self.attack.trigger == "none":
            flipped = self.backdoor.labels - 1 - self.data.labels
            return (
                Examples(self.data.values, flipped) if self.attack.flip == "labels" else self.data
            )
        victims = self.backdoor.victims(self.data).nonzero().flatten()
        count = round(self.attack.poison * len(self.data)) if len(victims) else 0
        # A semantic backdoor has few victims, so they repeat.
        chosen = victims[torch.randperm(max(count, len(victims)))[:count] % max(len(victims), 1)]
        whole = self.attack.trigger != "bars" and not self.attack.distributed
        bars = ALL_BARS if whole else slice(self.index % 4, None, self.attack.attackers)
        bad = self.backdoor.apply(self.data.subset(chosen), bars)
        untouched = torch.ones(len(self.data), dtype=torch.bool)
        # Where the victims are few, the model must still see them without the trigger.
        untouched[chosen] = self.attack.one_source
        good = self.data.subset(untouched)
        if self.attack.one_source:  # Other labels carry the trigger too, and keep their own.
            cover = self.data.subset(~self.backdoor.victims(self.data)).subset(slice(count))
            good += Examples(self.backdoor.apply(cover).values, cover.labels)
        both: Examples = good + bad
        return both

    def _projection(
        self, model: nn.Module, start: list[torch.Tensor]
    ) -> Callable[..., None] | None:
        """What pulls the model back inside the attack's limits after each batch."""
        attack, parameters = self.attack, list(model.parameters())
        if attack.layers == "all" and not attack.norm_bound and not attack.neurotoxin:
            return None
        weights = [index for index, parameter in enumerate(parameters) if parameter.ndim > 1]
        stop = {"all": len(start), "frozen_head": weights[-1], "early": weights[len(weights) // 2]}
        free = [torch.full_like(p, i < stop[attack.layers]) for i, p in enumerate(start)]
        radius = None
        if attack.norm_bound or attack.neurotoxin:
            fit(model, self.data, self.training, loss_of(model))
            honest = _change(parameters, start)
            _move(parameters, start, [torch.zeros_like(change) for change in honest])
            radius = attack.norm_bound and attack.norm_bound * float(_norm(honest))
            if attack.neurotoxin:  # Keep off the coordinates that honest training moves most.
                sizes = torch.cat([change.abs().flatten() for change in honest])
                limit = sizes.kthvalue(max(1, round((1 - attack.neurotoxin) * len(sizes)))).values
                free = [f * (change.abs() <= limit) for f, change in zip(free, honest, strict=True)]

        def project(*_: object) -> None:
            changes = [f * c for f, c in zip(free, _change(parameters, start), strict=True)]
            shrink = (radius / _norm(changes)).clamp(max=1) if radius else 1
            _move(parameters, start, [shrink * change for change in changes])

        return project


def _change(parameters: list[nn.Parameter], start: list[torch.Tensor]) -> list[torch.Tensor]:
    return [now.detach() - then for now, then in zip(parameters, start, strict=True)]


def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return (torch.stack([tensor.square().sum() for tensor in tensors]).sum() + 1e-12).sqrt()


@torch.no_grad()
def _move(
    parameters: list[nn.Parameter], start: list[torch.Tensor], changes: list[torch.Tensor]
) -> None:
    for parameter, then, change in zip(parameters, start, changes, strict=True):
        parameter.copy_(then + change)
