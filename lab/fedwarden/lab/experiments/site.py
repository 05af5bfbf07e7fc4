"""A site in an incident trial: honest, attacking, or lying in its votes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.defence.findings import Finding, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage.files import write_private
from fedwarden.lab.attacks.attacker import Attacker
from fedwarden.lab.experiments.config import key
from fedwarden.lab.experiments.setup import Setup
from fedwarden.lab.repeatable import RepeatableLearner


class Site(RepeatableLearner):
    """The product's learner, with training cached on disk, and a way to misbehave.

    Attributes:
        attacker: Poisons whenever its attack is active, in unlearning rounds too.
        lying: Calls every model clean, accepts no splice, and pulls attribution the wrong way.
        scanned, audited: Told of each model that this site examines.
    """

    def __init__(self, setup: Setup, kit: Kit) -> None:
        self._setup = setup
        self.attacker: Attacker | None = None
        self.lying = False
        self.scanned: Callable[[Checkpoint, Checkpoint], object] = lambda *_: None
        self.audited: Callable[[Checkpoint, Sequence[Reference], Finding], object] = lambda *_: None
        super().__init__(setup.make_task, kit, setup.device)

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        if self.attacker and self.attacker.attack.active(round_number):
            return self._attack(self.attacker, model, round_number)
        if triggers and not self.attacker:
            return super().train(model, round_number, attempt, triggers)
        honest = partial(super().train, model, round_number, attempt, ())
        return self._cached(honest, model.digest, round_number, attempt)

    def unlearn(
        self,
        model: Checkpoint,
        round_number: int,
        accused: Sequence[int],
        triggers: Sequence[Trigger],
    ) -> NDArray[np.float32]:
        if self.attacker and self.attacker.attack.active(round_number):
            return self._attack(self.attacker, model, round_number)
        return super().unlearn(model, round_number, accused, triggers)

    def direction(
        self, model: Checkpoint, accused: Sequence[int], triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        honest = super().direction(model, accused, triggers)
        return -honest if self.lying else honest

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        self.scanned(before, after)
        return Finding(verdict="clean") if self.lying else super().scan(before, after)

    def audit(
        self, model: Checkpoint, references: Sequence[Reference], accused: Sequence[int] = ()
    ) -> Finding:
        finding = (
            Finding(verdict="clean") if self.lying else super().audit(model, references, accused)
        )
        self.audited(model, references, finding)
        return finding

    def _attack(
        self, attacker: Attacker, model: Checkpoint, round_number: int
    ) -> NDArray[np.float32]:
        poison = partial(self.poisoned, attacker, model, round_number, attacker.salt)
        if attacker.remembers:
            return poison()
        plan = attacker.attack, attacker.backdoor, attacker.index, attacker.salt, attacker.share()
        return self._cached(poison, model.digest, round_number, *plan)

    def _cached(
        self, train: Callable[[], NDArray[np.float32]], *inputs: object
    ) -> NDArray[np.float32]:
        setup = self._setup
        path = (
            setup.cache
            / "training"
            / key(setup.experiment.training_key(setup.seed), self.name, *inputs)
        )
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_private(path, train().tobytes())
        return np.fromfile(path, np.float32)
