"""A user's task as the state machine's `Learner`: it joins training to the defence."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedwarden.client.defence import attribution, hardening, profiles, ruin
from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import CurvePoint, Finding, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.quality import Measurement, Quality
from fedwarden.client.protocol.interfaces import Reference, TrainingError
from fedwarden.client.training import loading, rehearsal
from fedwarden.client.training.loop import fit, proximal
from fedwarden.client.training.preparation import prepare
from fedwarden.client.training.seeds import privately_seeded, seeded
from fedwarden.client.training.starting import Start
from fedwarden.client.training.user_code import USERS_FAILURES, describe_failure, users_code
from fedwarden.client.training.wrappers import plainly
from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import wording
from fedwarden.common.limits import max_metric_words
from fedwarden.common.membership.kit import Kit
from fedwarden.proto.v1 import ledger_pb2 as pb

log = logging.getLogger("fedwarden")


class TorchLearner:
    """The model and data of the site whose kit this is, on one device.

    Attributes:
        context: What the audit works with; None if it cannot examine this task.

    Args:
        rehearse: First try all that a run does on a copy of the task.
    """

    def __init__(
        self, make_task: loading.MakeTask, kit: Kit, device: torch.device, *, rehearse: bool = False
    ) -> None:
        self._identity, self.device, charter = kit.identity(), device, kit.charter
        self.name = self._identity.name
        build = partial(loading.build, make_task, self.name, charter.run.seed)
        self.task, self.notes = (
            rehearsal.rehearsed(build, charter, device) if rehearse else (build(), [])
        )
        self._modes = {module: module.training for module in self.task.model.modules()}
        self._prepared = prepare(self.task, device)
        self.adapter, self._evaluator = self._prepared.adapter, self._prepared.evaluator
        self._loss = None if self.task.train else self._prepared.loss
        self._start = Start(self.adapter, kit, lambda: prepare(build(reseed=True), device).adapter)
        self.samples = self._prepared.data.size
        self.rule = self._screen if self.task.screen else None
        self.context: AuditContext | None = None
        self._unauditable, self._measured = "", False
        self.follow(charter, height=0)

    @property
    def description(self) -> pb.Task:
        return pb.Task(loss=self._prepared.inferred_loss, unauditable=bool(self._unauditable))

    def summary(self) -> list[str]:
        """What start-up has found out, in lines for a log."""
        layout, inferred = self.adapter.layout, self._prepared.inferred_loss
        left = [f"{len(s)} {kind}" for kind in ("frozen", "local") if (s := layout.of_kind(kind))]
        local = [slot.names[0] for slot in layout.of_kind("local")]
        loop = "its own loop" if self.task.train else "the default loop, and its own loss"
        checks = wording.checks(self._charter, unauditable=bool(self._unauditable))
        return [
            f"the task has {self.samples:,} examples, and trains with "
            + (f"the default loop; the inferred loss is {inferred}" if inferred else loop)
            + f"; {layout.tensors[-1][1].stop:,} values travel"
            + (f", and {' and '.join(left)} tensors do not" if left else "")
            + (f" (local: {shorten(', '.join(local), 400)})" if local else ""),
            f"{checks} ({self._unauditable})" if self._unauditable else checks,
        ]

    def follow(self, charter: Charter, height: int) -> None:
        defence = charter.defence
        if defence.audits and not (self.context or self._unauditable):
            try:
                with users_code("trying the audit"):
                    self.context = AuditContext(self._prepared)
            except SetupError as error:
                self._unauditable = str(error)
        if charter.screening.rule == "custom" and not self.rule:
            raise SetupError('screening.rule is "custom", so the task needs a `screen` function')
        checks = defence.policy.checks
        self._detector = profiles.detector(defence, self.adapter.layout) if checks else None
        self._charter, self._height = charter, height

    def starting_model(self, *, reseed: bool) -> Checkpoint:
        return self._start.model(reseed=reseed)

    def local_state(self) -> bytes:
        return self.adapter.local_state()

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        task, data = self.task, self._prepared.data
        settings = self._charter.training.in_round(round_number, self._charter.run.rounds)
        occasion = "train", round_number, attempt
        with self._training(model, *occasion), proximal(task.model, settings.proximal):
            if task.train:
                task.train(task.model, round_number)
            else:
                fit(task.model, data, settings, self._loss)
            if triggers and self.context and self._charter.defence.policy.unlearns:
                hardening.harden(self.context, triggers, settings)
            return self.adapter.change_since(model)

    def unlearn(
        self,
        model: Checkpoint,
        round_number: int,
        accused: Sequence[int],
        triggers: Sequence[Trigger],
    ) -> NDArray[np.float32]:
        with self._training(model, "unlearn", round_number, len(triggers)):
            if self.context:
                hardening.unlearn(self.context, accused, triggers, self._charter.training)
            return self.adapter.change_since(model) * np.float32(hardening.OVERSHOOT)

    def direction(
        self, model: Checkpoint, accused: Sequence[int], triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        with self._training(model, "direction"), plainly(self.task.model):
            if self.context:
                attribution.step_along_backdoor(self.context, accused, triggers)
            return self.adapter.change_since(model)

    def quality(self, model: Checkpoint) -> Quality:
        with self._examining(model):
            return self._evaluator.reported(model)

    def measure(self, model: Checkpoint) -> dict[str, Measurement]:
        found: dict[str, Measurement] = {}
        with self._forgiving(), self._examining(model):
            found |= self._evaluator.measure(model)
        if self._prepared.own_metrics:
            self.adapter.load(model)
            found = (own := self._measure_own()) | found | own
        return found

    def pooled(self, states: Mapping[str, Sequence[int]]) -> dict[str, float]:
        if not (own := self._prepared.own_metrics):
            return {}
        if not self._measured:  # Only `evaluate` shows which metrics these are the states of.
            self._measure_own()
        return {k: v for name, words in states.items() for k, v in own.pooled(name, words).items()}

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        with self._examining(after):
            if not self._detector:
                return Finding(verdict="clean")
            ruined = None
            with self._forgiving():
                ruined = ruin.check(*map(self._evaluator.on_sample, (before, after)))
            return ruined or self._detector.scan(before, after)

    def audit(
        self, model: Checkpoint, references: Sequence[Reference], accused: Sequence[int] = ()
    ) -> Finding:
        if not (self._detector and self.context):
            # A new charter can turn the defence off while an incident is open.
            reason = self._unauditable or "the charter has turned the defence off"
            return Finding(verdict="inconclusive", reason=reason)
        occasion = self._charter.run.seed, self.name, "audit", model.digest
        with self._examining(model), seeded(self.device, *occasion), users_code("the audit"):
            return self._detector.audit(self.context, model, references, accused)

    def splices(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> list[CurvePoint]:
        if not (self._detector and self.context):
            return []
        with self._examining(model), users_code("the search for a splice"):
            return self._detector.splices(self.context, model, references, finding)

    def _measure_own(self) -> dict[str, Measurement]:
        assert self._prepared.own_metrics
        self._measured, room = True, max_metric_words(len(self._charter.members))
        with self._forgiving():
            return self._prepared.own_metrics.measure(room)
        return {}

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
    def _forgiving(self) -> Iterator[None]:
        """A figure that cannot be measured is not worth stopping the run for."""
        try:
            yield
        except SetupError as error:
            log.error("%s", error)

    @contextmanager
    def _examining(self, model: Checkpoint) -> Iterator[None]:
        self._start.agree_with(model)
        with plainly(self.task.model):
            yield

    @contextmanager
    def _training(self, model: Checkpoint, *occasion: object) -> Iterator[None]:
        """Load `model` as the user built it, and turn a failure into one to try again after."""
        self._start.agree_with(model)
        self.adapter.load(model)
        for module, training in self._modes.items():
            module.training = training
        try:
            with self._random(model, *occasion):
                yield
        except SetupError:  # Trying again would not help.
            raise
        except USERS_FAILURES as error:
            raise TrainingError(f"training failed: {describe_failure(error)}") from error
        finally:
            self.task.model.to(self.device).zero_grad()
