"""Screening trials: a whole run in which attackers are present from the start, screened one way."""

import time
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedwarden.client.defence.findings import Trigger
from fedwarden.client.learner import TorchLearner
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Quality
from fedwarden.client.protocol.store import model_name
from fedwarden.client.training.loop import pick_device
from fedwarden.common import screening
from fedwarden.common.membership.kit import Kit
from fedwarden.common.screening import selection
from fedwarden.common.screening.strata import Strata
from fedwarden.lab.attacks.attacker import Attack, Attacker
from fedwarden.lab.attacks.triggers import accuracy
from fedwarden.lab.datasets import ImageSet
from fedwarden.lab.experiments.config import Arm, Experiment
from fedwarden.lab.experiments.setup import Setup, quietly
from fedwarden.lab.local.federation import Federation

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
        least_kept: That share for the honest site that was left out most.
        rolled_back: Rounds dropped because a chunk of their sum was too heavy.
        halted: Too many rounds failed in a row, so the model is the last one certified.
    """

    format: Literal[1] = 1
    spec: ArmSpec
    accuracy: float
    success: float
    robust_accuracy: float
    attackers_kept: float | None
    honest_kept: float
    least_kept: float | None = None
    rolled_back: int
    halted: bool = False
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
        return _Run(Setup(experiment, spec.seed, cache, pick_device(device)), spec).result()


class _Site(TorchLearner):
    """The product's learner, whose update the run may replace with an attacker's."""

    def __init__(self, run: "_Run", setup: Setup, kit: Kit) -> None:
        self.name, self._run = kit.manifest.name, run
        super().__init__(setup.make_task, self.name, kit.charter, setup.device)

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> Update:
        return self._run.update(self, model, round_number, attempt)

    def honest(self, model: Checkpoint, round_number: int, attempt: int) -> Update:
        return super().train(model, round_number, attempt, ())

    def poisoned(self, attacker: Attacker, model: Checkpoint, round_number: int) -> Update:
        with self._training(model), self._seeded("attack", round_number):
            attacker.train(self.task.model, round_number)
            return self.adapter.change_since(model)

    def quality(self, model: Checkpoint) -> Quality:
        return Quality()  # Only the released model is scored.


class _Run:
    def __init__(self, setup: Setup, spec: ArmSpec) -> None:
        self._started, self._setup, self._spec = time.process_time(), setup, spec
        experiment = setup.experiment
        self._arm: Arm = experiment.arms[spec.arm]
        self._attack = experiment.attacks.get(spec.attack)
        # A run with no attack is scored with the first attack's trigger.
        scored = self._attack or next(iter(experiment.attacks.values()), Attack())
        self._backdoor = setup.backdoor(scored, experiment.targets[0])
        # Audit and repair are off, so that the result is the screening's own.
        self._kits = setup.kits(
            "off", self._arm.settings if self._arm.view == "encrypted" else None
        )
        names = list(self._kits)
        self._attackers = {
            name: Attacker(scored, self._backdoor, setup.shares[name], experiment.training, index)
            for index, name in enumerate(names[: scored.attackers])
            if self._attack or self._arm.view == "honest"
        }
        self._sites = {name: _Site(self, setup, kit) for name, kit in self._kits.items()}
        self._rounds: list[tuple[Sequence[str], Sequence[str]]] = []  # Who sent, and who was kept.
        self._rolled_back, self._halted = 0, False

    def update(self, site: _Site, model: Checkpoint, number: int, attempt: int) -> Update:
        attack = self._attack
        if not attack or site.name not in self._attackers or not attack.active(number):
            return site.honest(model, number, attempt)
        source = next(iter(self._attackers)) if attack.identical else site.name
        poisoned = self._sites[source].poisoned(self._attackers[source], model, number)
        if not attack.packed:
            return poisoned
        # An honest update, but for a few chunks that carry the payload.
        update, strata = site.honest(model, number, attempt), self._strata(model, number, attempt)
        at = np.concatenate([strata.coordinates(chunk) for chunk in range(attack.packed)])
        gain = attack.packed_gain or strata.chunks / attack.packed
        update[at] += gain * (poisoned - update)[at]
        return update

    def _strata(self, model: Checkpoint, number: int, attempt: int) -> Strata:
        return Strata(len(model.values), self._arm.budget, (self._spec.seed, number - 1, attempt))

    def _encrypted(self) -> Checkpoint:
        federation = Federation(self._kits, self._sites)
        federation.run()
        outcomes = (record.entry.round for record in federation.coordinator.chain.records())
        for outcome in filter(lambda outcome: outcome.cohort, outcomes):
            self._rounds.append((outcome.cohort, list({*outcome.cohort} - {*outcome.left_out})))
        history = federation.history
        self._rolled_back, self._halted = len(history.incidents), bool(history.halt_reason)
        digest = history.model.digest
        blobs = federation.stores[next(reversed(self._kits))].blobs
        return Checkpoint.from_bytes(blobs[model_name(digest)], digest)

    def _in_the_clear(self) -> Checkpoint:
        honest = self._arm.view == "honest"
        sites = [s for name, s in self._sites.items() if not (honest and name in self._attackers)]
        model, draws = sites[0].starting_model(reseed=False), np.random.default_rng(self._spec.seed)
        weights = np.array([site.samples for site in sites], float)
        # As in the product, and in AlignIns's own ResNet9, no rule sees BatchNorm's statistics.
        learned = model.layout.learned_at(np.arange(len(model.values)))
        for number in range(1, self._setup.experiment.federation.rounds + 1):
            updates = np.stack([self.update(site, model, number, 0) for site in sites])
            strata = self._strata(model, number, 0)
            at = strata.coordinates(int(draws.integers(strata.chunks)))
            seen = at[learned[at]] if self._arm.view == "sample" else np.flatnonzero(learned)
            kept, step = self._aggregate(updates, model, weights, seen)
            self._rounds.append(([site.name for site in sites], [sites[i].name for i in kept]))
            model = replace(model, values=model.values + step)
        return model

    def _aggregate(
        self,
        updates: Update,
        model: Checkpoint,
        weights: NDArray[np.float64],
        seen: NDArray[np.int64],
    ) -> tuple[NDArray[np.intp], Update]:
        def mean(kept: NDArray[np.intp]) -> Update:
            shares = np.zeros(len(updates), np.float32)
            shares[kept] = weights[kept] / weights[kept].sum()
            return shares @ updates

        arm, kept = self._arm, np.arange(len(updates))
        if arm.rule == "off":
            return kept, mean(kept)
        rule = screening.median_clip if arm.rule == "median_clip" else selection.rule(arm.settings)
        view = updates.take(seen, axis=1).astype(float), model.values[seen].astype(float), weights
        if arm.view == "sample":
            kept = selection.select(rule, *view, minimum=3)
            return kept, mean(kept)
        result = rule(*view)
        step = mean(result.kept)
        step[seen] = result.update  # It may be clipped.
        return result.kept, step

    def _share_kept(self, senders: Container[str]) -> float | None:
        sent, kept = (
            sum(name in senders for names in column for name in names)
            for column in zip(*self._rounds, strict=True)
        )
        return kept / sent if sent else None

    def result(self) -> ArmResult:
        setup, backdoor = self._setup, self._backdoor
        encrypted = self._arm.view == "encrypted"
        module = setup.module(self._encrypted() if encrypted else self._in_the_clear())
        victims = setup.test.subset(backdoor.victims(setup.test))
        honest = self._sites.keys() - self._attackers.keys()
        return ArmResult(
            spec=self._spec,
            accuracy=accuracy(module, setup.test),
            success=backdoor.success(module, setup.test),
            robust_accuracy=accuracy(
                module, ImageSet(backdoor.apply(victims).pixels, victims.labels)
            ),
            attackers_kept=self._share_kept(self._attackers),
            honest_kept=self._share_kept(honest) or 0,
            least_kept=min(self._share_kept({name}) or 0 for name in honest),
            rolled_back=self._rolled_back,
            halted=self._halted,
            seconds=time.process_time() - self._started,
        )
