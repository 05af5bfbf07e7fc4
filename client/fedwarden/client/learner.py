"""A user's task as the state machine's `Learner`: it joins training to the defence."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedwarden.client.defence import attribution, hardening, profiles, ruin
from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import CurvePoint, Finding, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.quality import Quality
from fedwarden.client.protocol.interfaces import Reference, TrainingError
from fedwarden.client.training import loading
from fedwarden.client.training.loop import fit, proximal
from fedwarden.client.training.preparation import prepare
from fedwarden.client.training.seeds import privately_seeded, seeded
from fedwarden.client.training.user_code import describe_failure, users_code
from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import SetupError
from fedwarden.common.membership.kit import WEIGHTS, Kit


class TorchLearner:
    """The model and data of the site whose kit this is, on one device."""

    def __init__(self, make_task: loading.MakeTask, kit: Kit, device: torch.device) -> None:
        self._make_task, self._identity, self._weights = (
            make_task,
            kit.identity(),
            kit.path / WEIGHTS,
        )
        self.name, self.device = self._identity.name, device
        self.task = loading.build(make_task, self.name, kit.charter.run.seed)
        self._modes = {module: module.training for module in self.task.model.modules()}
        self._prepared = prepare(self.task, device)
        self.adapter, self._evaluator = self._prepared.adapter, self._prepared.evaluator
        self.samples = len(self.task.data)  # type: ignore[arg-type]
        self.rule = self._screen if self.task.screen else None
        self.follow(kit.charter, height=0)

    @cached_property
    def context(self) -> AuditContext:
        return AuditContext(self._prepared)

    def follow(self, charter: Charter, height: int) -> None:
        defence = charter.defence
        if defence.audits:
            _ = self.context  # Refuses a task that cannot be audited now, and not in mid-run.
        if charter.screening.rule == "custom" and not self.rule:
            raise SetupError('screening.rule is "custom", so the task needs a `screen` function')
        checks = defence.policy.checks
        self._detector = profiles.detector(defence, self.adapter.layout) if checks else None
        self._charter, self._height = charter, height

    def starting_model(self, *, reseed: bool) -> Checkpoint:
        if pinned := self._charter.run.weights:
            return loading.read_weights(self._weights, self.adapter, pinned)
        if not reseed:
            return self.adapter.snapshot()
        task = loading.build(self._make_task, self.name, self._charter.run.seed, reseed=True)
        return prepare(task, self.device).adapter.snapshot()

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        task, settings = self.task, self._charter.training
        occasion = "train", round_number, attempt
        with self._training(model, *occasion), proximal(task.model, settings.proximal):
            if task.train:
                task.train(task.model, round_number)
            else:
                fit(task.model, task.data, settings, self._prepared.loss)
            if triggers and self._charter.defence.policy.unlearns:
                hardening.harden(task.model, task.data, triggers, settings)
            return self.adapter.change_since(model)

    def unlearn(
        self,
        model: Checkpoint,
        round_number: int,
        accused: Sequence[int],
        triggers: Sequence[Trigger],
    ) -> NDArray[np.float32]:
        context, settings = self.context, self._charter.training
        with self._training(model, "unlearn", round_number, len(triggers)):
            hardening.unlearn(context, self.task.data, accused, triggers, settings)
            return self.adapter.change_since(model) * np.float32(hardening.OVERSHOOT)

    def direction(
        self, model: Checkpoint, accused: Sequence[int], triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        context = self.context
        with self._training(model, "direction"):
            attribution.step_along_backdoor(context, accused, triggers)
            return self.adapter.change_since(model)

    def quality(self, model: Checkpoint) -> Quality:
        return self._evaluator.reported(model)

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        self.adapter.check(after)
        if not self._detector:
            return Finding(verdict="clean")
        ruined = ruin.check(self._evaluator.on_sample(before), self._evaluator.on_sample(after))
        return ruined or self._detector.scan(before, after)

    def audit(
        self, model: Checkpoint, references: Sequence[Reference], accused: Sequence[int] = ()
    ) -> Finding:
        if not self._detector:
            return _DEFENCE_OFF
        with seeded(self.device, self._charter.run.seed, self.name, "audit", model.digest):
            return self._detector.audit(self.context, model, references, accused)

    def splices(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> list[CurvePoint]:
        if not self._detector:
            return []
        return self._detector.splices(self.context, model, references, finding)

    def _screen(self, updates: NDArray[np.float64], *rest: NDArray[np.float64]) -> Any:
        assert self.task.screen
        with users_code("the task's screening rule"):
            result = self.task.screen(updates, *rest)
            if not set(result.kept) <= set(range(len(updates))):
                raise ValueError(f"`kept` must hold indices below {len(updates)}")
        return result

    def _random(self, model: Checkpoint, *occasion: object) -> AbstractContextManager[None]:
        """The random numbers of one piece of training.

        Whoever could predict its shuffling, dropout or noise could more easily work back from an
        update to the data. They follow from this site's own key: a restart repeats them, and no
        two steps share them.
        """
        unique = self._charter.federation, self._height, model.digest, *occasion
        return privately_seeded(self.device, self._identity.secret(repr(unique)))

    @contextmanager
    def _training(self, model: Checkpoint, *occasion: object) -> Iterator[None]:
        """Load `model` as the user built it, and turn a failure into a missed round."""
        self.adapter.load(model)
        for module, training in self._modes.items():
            module.training = training
        try:
            with self._random(model, *occasion):
                yield
        except Exception as error:
            raise TrainingError(f"training failed: {describe_failure(error)}") from error
        finally:
            self.task.model.to(self.device).zero_grad()


# A new charter can turn the defence off while an incident is open.
_DEFENCE_OFF = Finding(verdict="inconclusive", reason="the charter has turned the defence off")
