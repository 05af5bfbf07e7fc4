"""Screening trials: a whole run in which attackers are present from the start, screened one way."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedwarden.client.checkpoint import Checkpoint
from fedwarden.client.findings import Trigger
from fedwarden.client.learner import TorchLearner
from fedwarden.client.ports import Quality
from fedwarden.client.shelf import model_name
from fedwarden.client.training import pick_device
from fedwarden.common import screening
from fedwarden.common.kit import Kit
from fedwarden.common.screening import selection
from fedwarden.common.screening.strata import Strata
from fedwarden.lab.attacks import Attack, Attacker
from fedwarden.lab.datasets import Images
from fedwarden.lab.experiments.config import Arm, Experiment
from fedwarden.lab.experiments.world import World, quietly
from fedwarden.lab.federation import Federation
from fedwarden.lab.triggers import accuracy

NO_ATTACK = "none"
Update = NDArray[np.float32]


class ArmSpec(BaseModel, frozen=True):
    seed: int
    arm: str
    attack: str

    def __str__(self) -> str:
        return f"{self.arm}-{self.attack}-seed{self.seed}"


class ArmResult(BaseModel):
    """One run's released model, and whom its rounds summed.

    Attributes:
        success, robust_accuracy: The shares of triggered test images that get the attacker's
            label, and their own.
        attackers_kept, honest_kept: Shares of the updates sent.
        rolled_back: Rounds dropped because a chunk of their sum was too heavy.
    """

    format: Literal[1] = 1
    spec: ArmSpec
    accuracy: float
    success: float
    robust_accuracy: float
    attackers_kept: float | None
    honest_kept: float
    rolled_back: int
    seconds: float


def specs(experiment: Experiment) -> list[ArmSpec]:
    return [
        ArmSpec(seed=seed, arm=name, attack=attack)
        for seed in experiment.seeds
        for attack in (NO_ATTACK, *experiment.attacks)
        for name, arm in experiment.arms.items()
        if attack in arm.attacks or not arm.attacks
    ]


def run(experiment: Experiment, spec: ArmSpec, cache: Path, device: str) -> ArmResult:
    with quietly():
        return _Run(World(experiment, spec.seed, cache, pick_device(device)), spec).result()


class _Site(TorchLearner):
    """The product's learner, whose update the run may replace with an attacker's."""

    def __init__(self, run: "_Run", world: World, kit: Kit) -> None:
        self.name, self._run = kit.label.name, run
        super().__init__(world.make_task, self.name, kit.charter, world.device)

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> Update:
        return self._run.update(self, model, round_number, attempt)

    def honest(self, model: Checkpoint, round_number: int, attempt: int) -> Update:
        return super().train(model, round_number, attempt, ())

    def poisoned(self, attacker: Attacker, model: Checkpoint, round_number: int) -> Update:
        with self._training(model), self._seeded("attack", round_number):
            attacker.train(self.task.model, round_number)
            return self.binding.change_since(model)

    def quality(self, model: Checkpoint) -> Quality:
        return Quality()  # Only the released model is scored.


class _Run:
    def __init__(self, world: World, spec: ArmSpec) -> None:
        self._started, self._world, self._spec = time.process_time(), world, spec
        experiment = world.experiment
        self._arm: Arm = experiment.arms[spec.arm]
        self._attack = experiment.attacks.get(spec.attack)
        # A run with no attack is scored with the first attack's trigger.
        scored = self._attack or next(iter(experiment.attacks.values()), Attack())
        self._backdoor = world.backdoor(scored, experiment.targets[0])
        # Audit and repair are off, so that the result is the screening's own.
        self._kits = world.kits(
            "off", self._arm.settings if self._arm.view == "encrypted" else None
        )
        names = list(self._kits)
        self._attackers = {
            name: Attacker(scored, self._backdoor, world.shares[name], experiment.training, index)
            for index, name in enumerate(names[: scored.attackers])
            if self._attack or self._arm.view == "honest"
        }
        self._sites = {name: _Site(self, world, kit) for name, kit in self._kits.items()}
        self._rounds: list[tuple[Sequence[str], Sequence[str]]] = []  # Who sent, and who was kept.
        self._rolled_back = 0

    def update(self, site: _Site, model: Checkpoint, number: int, attempt: int) -> Update:
        attack = self._attack
        if not attack or site.name not in self._attackers or not attack.active(number):
            return site.honest(model, number, attempt)
        source = next(iter(self._attackers)) if attack.identical else site.name
        poisoned = self._sites[source].poisoned(self._attackers[source], model, number)
        if not attack.packed:
            return poisoned
        # An honest update, but for a few chunks that carry the whole payload, scaled up.
        update, strata = site.honest(model, number, attempt), self._strata(model, number, attempt)
        at = np.concatenate([strata.coordinates(chunk) for chunk in range(attack.packed)])
        update[at] += (poisoned - update)[at] * (strata.chunks / attack.packed)
        return update

    def _strata(self, model: Checkpoint, number: int, attempt: int) -> Strata:
        return Strata(len(model.values), self._arm.budget, (self._spec.seed, number - 1, attempt))

    def _encrypted(self) -> Checkpoint:
        federation = Federation(self._kits, self._sites)
        federation.run()
        outcomes = (record.entry.round for record in federation.coordinator.chain.records())
        for outcome in filter(lambda outcome: outcome.cohort, outcomes):
            self._rounds.append((outcome.cohort, list({*outcome.cohort} - {*outcome.left_out})))
        digest, self._rolled_back = (
            federation.history.model.digest,
            len(federation.history.incidents),
        )
        vault = federation.stores[next(reversed(self._kits))].vault
        return Checkpoint.from_bytes(vault[model_name(digest)], digest)

    def _in_the_clear(self) -> Checkpoint:
        honest = self._arm.view == "honest"
        sites = [s for name, s in self._sites.items() if not (honest and name in self._attackers)]
        model, draws = sites[0].starting_model(reseed=False), np.random.default_rng(self._spec.seed)
        weights = np.array([site.samples for site in sites], float)
        for number in range(1, self._world.experiment.federation.rounds + 1):
            updates = np.stack([self.update(site, model, number, 0) for site in sites])
            strata = self._strata(model, number, 0)
            at = strata.coordinates(int(draws.integers(strata.chunks)))
            kept, step = self._aggregate(updates, model, weights, at)
            self._rounds.append(([site.name for site in sites], [sites[i].name for i in kept]))
            model = replace(model, values=(model.values + step).astype(np.float32))
        return model

    def _aggregate(
        self,
        updates: Update,
        model: Checkpoint,
        weights: NDArray[np.float64],
        at: NDArray[np.int64],
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        arm, kept = self._arm, np.arange(len(updates))
        if arm.view == "sample":
            sample = updates[:, at].astype(float), model.values[at].astype(float)
            kept = selection.select(selection.rule(arm.settings), *sample, weights, minimum=3)
        elif arm.rule != "off":
            rule = (
                screening.median_clip if arm.rule == "median_clip" else selection.rule(arm.settings)
            )
            result = rule(updates.astype(float), model.values.astype(float), weights)
            return result.kept, result.update
        return kept, (weights[kept] / weights[kept].sum()).astype(np.float32) @ updates[kept]

    def _share_kept(self, *, attackers: bool) -> float | None:
        sent, kept = (
            sum((name in self._attackers) == attackers for names in column for name in names)
            for column in zip(*self._rounds, strict=True)
        )
        return kept / sent if sent else None

    def result(self) -> ArmResult:
        world, backdoor = self._world, self._backdoor
        encrypted = self._arm.view == "encrypted"
        module = world.module(self._encrypted() if encrypted else self._in_the_clear())
        victims = world.test.subset(backdoor.victims(world.test))
        return ArmResult(
            spec=self._spec,
            accuracy=accuracy(module, world.test),
            success=backdoor.success(module, world.test),
            robust_accuracy=accuracy(
                module, Images(backdoor.apply(victims).pixels, victims.labels)
            ),
            attackers_kept=self._share_kept(attackers=True),
            honest_kept=self._share_kept(attackers=False) or 0,
            rolled_back=self._rolled_back,
            seconds=time.process_time() - self._started,
        )
