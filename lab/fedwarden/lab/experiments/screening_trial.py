"""Screening trials: a whole run in which attackers are present from the start, screened one way."""

import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedwarden.client.defence.findings import Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.quality import Measurement
from fedwarden.client.training.devices import pick_device
from fedwarden.common import screening
from fedwarden.common.membership.kit import Kit
from fedwarden.common.screening import samples, selection
from fedwarden.lab.attacks.attacker import Attack, Attacker
from fedwarden.lab.attacks.triggers import accuracy
from fedwarden.lab.datasets import Examples
from fedwarden.lab.experiments.config import Experiment
from fedwarden.lab.experiments.setup import Setup, quietly
from fedwarden.lab.local.federation import Federation
from fedwarden.lab.repeatable import RepeatableLearner

NO_ATTACK = "none"
PARTS = 21  # `packed` counts in these.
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
        rolled_back: Sums that were discarded because an opened sample failed screening.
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


class _Site(RepeatableLearner):
    """A site whose update the run supplies."""

    def __init__(self, run: _Run, setup: Setup, kit: Kit) -> None:
        self._run = run
        super().__init__(setup.make_task, kit, setup.device)

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> Update:
        return self._run.upload(self, model, round_number, attempt)

    def honest(self, model: Checkpoint, round_number: int, attempt: int) -> Update:
        return super().train(model, round_number, attempt, ())

    def measure(self, model: Checkpoint) -> dict[str, Measurement]:
        return {}  # Only the released model is scored.


class _Run:
    """One federation of the product's own machines.

    The product never shows a rule whole updates. For an arm that needs that, the sites pool their
    updates in the clear, and each uploads the rule's aggregate to a sealed round.
    """

    def __init__(self, setup: Setup, spec: ArmSpec) -> None:
        self._started, self._setup, self._spec = time.process_time(), setup, spec
        experiment = setup.experiment
        self._arm = arm = experiment.arms[spec.arm]
        self._attack = experiment.attacks.get(spec.attack)
        # A run with no attack is scored with the first attack's trigger.
        scored = self._attack or next(iter(experiment.attacks.values()), Attack())
        self._backdoor = setup.backdoor(scored, experiment.targets[0])
        # Audit and repair are off, so that the result is the screening's own.
        kits = setup.kits("off", arm.settings if arm.view == "encrypted" else None)
        self._attackers = {
            name: Attacker(scored, self._backdoor, setup.shares[name], experiment.training, index)
            for index, name in enumerate(list(kits)[: scored.attackers])
            if self._attack or arm.view == "honest"
        }
        self._sites = {name: _Site(self, setup, kit) for name, kit in kits.items()}
        self._federation = Federation(kits, self._sites)
        self._in_the_clear = arm.view == "honest" or (arm.view != "encrypted" and arm.rule != "off")
        self._records = [0] * len(kits)
        self._aggregates: dict[int, Update] = {}  # Of the present round, by its number.
        self._rounds: list[tuple[Sequence[str], Sequence[str]]] = []  # Who sent, and who was kept.

    def upload(self, site: _Site, model: Checkpoint, number: int, attempt: int) -> Update:
        if not self._in_the_clear:
            return self._update(site, model, number, attempt)
        if number not in self._aggregates:
            self._aggregates = {number: self._aggregate(model, number, attempt)}
        return self._aggregates[number]

    def _update(self, site: _Site, model: Checkpoint, number: int, attempt: int) -> Update:
        attack = self._attack
        if not attack or site.name not in self._attackers or not attack.active(number):
            return site.honest(model, number, attempt)
        source = next(iter(self._attackers)) if attack.identical else site.name
        poisoned = self._sites[source].poisoned(self._attackers[source], model, number)
        if not attack.packed:
            return poisoned
        # An honest update, but for a share of the coordinates.
        update, values = site.honest(model, number, attempt), len(model.values)
        chosen = np.random.default_rng([self._spec.seed, number]).random(values)
        at = np.flatnonzero(chosen < attack.packed / PARTS)
        if not attack.truthful:
            at = np.setdiff1d(at, self._first_sample(model))
        update[at] += (attack.packed_gain or PARTS / attack.packed) * (poisoned - update)[at]
        return update

    def _first_sample(self, model: Checkpoint) -> NDArray[np.int64]:
        count = samples.size(len(model.values), self._arm.budget, openings=0)
        return samples.coordinates(len(model.values), count, model.digest)

    def _aggregate(self, model: Checkpoint, number: int, attempt: int) -> Update:
        """What the arm's rule makes of a round's updates, seen without encryption."""
        arm, absent = self._arm, self._attackers if self._arm.view == "honest" else ()
        sites = [site for name, site in self._sites.items() if name not in absent]
        updates = np.stack([self._update(site, model, number, attempt) for site in sites])
        weights, kept = np.array([site.samples for site in sites], float), np.arange(len(sites))
        at, result = np.arange(len(model.values)), None
        if arm.view == "sample":
            at = self._first_sample(model)
        # As in the product, and in AlignIns's own ResNet9, no rule sees BatchNorm's statistics.
        at = at[model.layout.learned_at(at)]
        if arm.rule != "off":
            clips = arm.rule == "median_clip"
            rule = screening.median_clip if clips else selection.rule(arm.settings)
            seen = updates.take(at, axis=1).astype(float), model.values[at].astype(float), weights
            if arm.view == "sample":
                self._records = selection.records(self._records, *seen, arm.settings)
                least = self._federation.history.members.smallest_cohort
                kept = selection.select(rule, *seen, least, self._records)
            else:
                kept = (result := rule(*seen)).kept
        self._rounds.append(([site.name for site in sites], [sites[i].name for i in kept]))
        shares = np.zeros(len(sites), np.float32)
        shares[kept] = weights[kept] / weights[kept].sum()
        aggregate: Update = shares @ updates
        if result:
            aggregate[at] = result.update  # The rule may have clipped it.
        return aggregate

    def _share_kept(self, senders: Container[str]) -> float | None:
        sent, kept = (
            sum(name in senders for names in column for name in names)
            for column in zip(*self._rounds, strict=True)
        )
        return kept / sent if sent else None

    def result(self) -> ArmResult:
        setup, backdoor = self._setup, self._backdoor
        federation, history = self._federation, self._federation.history
        federation.run()
        for record in () if self._in_the_clear else federation.coordinator.chain.records():
            if cohort := record.entry.round.cohort:
                self._rounds.append((cohort, list({*cohort} - {*record.entry.round.left_out})))
        module = setup.module(federation.model(next(reversed(self._sites))))
        victims = setup.test.subset(backdoor.victims(setup.test))
        honest = self._sites.keys() - self._attackers.keys()
        return ArmResult(
            spec=self._spec,
            accuracy=accuracy(module, setup.test),
            success=backdoor.success(module, setup.test),
            robust_accuracy=accuracy(
                module, Examples(backdoor.apply(victims).values, victims.labels)
            ),
            attackers_kept=self._share_kept(self._attackers),
            honest_kept=self._share_kept(honest) or 0,
            least_kept=min(self._share_kept({name}) or 0 for name in honest),
            rolled_back=sum(
                bool(r.entry.void.flagged) for r in federation.coordinator.chain.records()
            ),
            halted=bool(history.halt),
            seconds=time.process_time() - self._started,
        )
