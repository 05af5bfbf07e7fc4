"""A user's task as the state machine's `Learner`: all that touches torch goes through here."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedwarden.client.defence import hardening
from fedwarden.client.defence.classifier import Classifier, UnauditableError, draw
from fedwarden.client.defence.default.detector import DefaultDetector
from fedwarden.client.defence.detector import AuditContext, Detector
from fedwarden.client.defence.findings import CurvePoint, Finding, Trigger
from fedwarden.client.defence.paper import PaperDetector
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Quality, Reference, TrainingError
from fedwarden.client.training import loading
from fedwarden.client.training.adapter import ModelAdapter, call_order, infer_layout
from fedwarden.client.training.loop import fit, proximal
from fedwarden.client.training.task import Task
from fedwarden.common.config.charter import Charter
from fedwarden.common.config.settings import Defence
from fedwarden.common.errors import SetupError
from fedwarden.common.membership.kit import WEIGHTS

QUALITY_INPUTS = 256
RUINOUS_DROP = 0.25


def inspect(
    task: Task, defence: Defence, device: torch.device
) -> tuple[ModelAdapter, AuditContext | None]:
    """Find a task's layers, head and input range. Only a classifier gets a context.

    Raises:
        SetupError: The audit is on, and cannot handle this model.
    """
    model, classifier, called = task.model.to(device), None, []
    small = task.holdout is None or len(task.holdout) < QUALITY_INPUTS  # type: ignore[arg-type]
    part = "data" if small else "holdout"
    try:
        sample = draw(getattr(task, part), device)
        classifier = Classifier(model, sample, task.input_range)
        called = call_order(model, lambda: classifier and classifier.predict(sample.inputs[:2]))
        if defence.audits:
            classifier.check_differentiable()
        if small and task.holdout is not None:
            part = "holdout"
            classifier.quality_on(task.holdout)
    except SetupError as error:
        if defence.audits and isinstance(error, UnauditableError):
            raise SetupError(
                f"the audit cannot handle this task: {error}. Change the task, or have the admin "
                "set defence.audit = false in the charter."
            ) from None
        if defence.audits:
            raise SetupError(f"the task's {part} does not fit its model: {error}") from None
    labels = classifier.labels if classifier else None
    adapter = ModelAdapter(
        model, infer_layout(model, called, labels, head=task.head, layers=task.layers)
    )
    if defence.profile == "paper" and not adapter.layout.head:
        raise SetupError("the paper profile needs a last layer with one weight row for each label")
    return adapter, AuditContext(adapter, classifier) if classifier else None


def detector(defence: Defence) -> Detector:
    return PaperDetector(defence) if defence.profile == "paper" else DefaultDetector(defence)


@contextmanager
def seeded(device: torch.device, *parts: object) -> Iterator[None]:
    """Run reproducibly, without disturbing the random numbers of the user's own code."""
    cards = range(torch.cuda.device_count() if device.type == "cuda" else 0)  # All get the seed.
    with torch.random.fork_rng(cards):
        torch.manual_seed(int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7]))
        yield


class TorchLearner:
    """One site's model and data on one device.

    Args:
        weights: Where the starting weights are, if the charter pins some.
    """

    def __init__(
        self,
        make_task: loading.MakeTask,
        name: str,
        charter: Charter,
        device: torch.device,
        weights: Path = Path(WEIGHTS),
    ) -> None:
        self._weights = weights
        self._make_task, self._name, self._charter, self._device = make_task, name, charter, device
        self.task = loading.build(make_task, name, charter.run.seed)
        self._modes = {module: module.training for module in self.task.model.modules()}
        self.adapter, self.context = inspect(self.task, charter.defence, device)
        if torch.initial_seed() == charter.run.seed:
            torch.seed()  # The charter's seed is public, and a user's loop may add private noise.
        self.samples = len(self.task.data)  # type: ignore[arg-type]
        self.rule = self._screen if self.task.screen else None
        self._qualities: dict[bytes, Quality] = {}
        self.follow(charter)

    def follow(self, charter: Charter) -> None:
        if charter.defence.audits and not self._charter.defence.audits:
            inspect(self.task, charter.defence, self._device)
        if charter.screening.rule == "custom" and not self.rule:
            raise SetupError('screening.rule is "custom", so the task needs a `screen` function')
        self._charter, self._detector = charter, detector(charter.defence)

    def starting_model(self, *, reseed: bool) -> Checkpoint:
        if pinned := self._charter.run.weights:
            return loading.read_weights(self._weights, self.adapter, pinned)
        if not reseed:
            return self.adapter.snapshot()
        with self._seeded():  # Or the public seed would stay in the generators.
            task = loading.build(self._make_task, self._name, self._charter.run.seed, reseed=True)
            return inspect(task, self._charter.defence, self._device)[0].snapshot()

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        task, settings = self.task, self._charter.training
        with self._training(model), proximal(task.model, settings.proximal):
            if task.train:
                task.train(task.model, round_number)
            with self._seeded("train", round_number, attempt):
                if not task.train:
                    fit(task.model, task.data, settings)
                if triggers and self.context and self._charter.defence.profile == "default":
                    hardening.harden(self.context, task.data, triggers, settings)
            return self.adapter.change_since(model)

    def unlearn(
        self,
        model: Checkpoint,
        round_number: int,
        accused: Sequence[int],
        triggers: Sequence[Trigger],
    ) -> NDArray[np.float32]:
        assert self.context
        with self._training(model), self._seeded("unlearn", round_number, len(triggers)):
            hardening.unlearn(
                self.context, self.task.data, accused, triggers, self._charter.training
            )
            return self.adapter.change_since(model) * np.float32(hardening.OVERSHOOT)

    def quality(self, model: Checkpoint) -> Quality:
        if not self.context or self.task.holdout is None:
            return self._sample_quality(model)
        self.adapter.load(model)
        return self.context.classifier.quality_on(self.task.holdout)

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        self.adapter.check(after)
        if self._charter.defence.profile == "off":
            return Finding(verdict="clean")
        old, new = self._sample_quality(before), self._sample_quality(after)
        if not math.isfinite(new.loss):
            return Finding(verdict="ruined", reason="the model gives NaN or infinite outputs")
        if old.correct - new.correct > max(old.correct / 2, RUINOUS_DROP * old.examples):
            change = f"{old.correct / old.examples:.0%} to {new.correct / new.examples:.0%}"
            return Finding(verdict="ruined", reason=f"accuracy fell from {change}")
        return self._detector.scan(before, after)

    def audit(
        self, model: Checkpoint, references: Sequence[Reference], accused: Sequence[int] = ()
    ) -> Finding:
        assert self.context
        with self._seeded("audit", model.digest):
            return self._detector.audit(self.context, model, references, accused)

    def splices(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> list[CurvePoint]:
        assert self.context
        return self._detector.splices(self.context, model, references, finding)

    def _screen(self, updates: NDArray[np.float64], *rest: NDArray[np.float64]) -> Any:
        assert self.task.screen
        with loading.users_code("the task's screening rule"):
            result = self.task.screen(updates, *rest)
            if not set(result.kept) <= set(range(len(updates))):
                raise ValueError(f"`kept` must hold indices below {len(updates)}")
        return result

    def _sample_quality(self, model: Checkpoint) -> Quality:
        if self.context and model.digest not in self._qualities:
            self.adapter.load(model)
            quality = self.context.classifier.quality(
                self.context.classifier.sample[:QUALITY_INPUTS]
            )
            self._qualities = dict([*self._qualities.items(), (model.digest, quality)][-2:])
        return self._qualities.get(model.digest, Quality())

    def _seeded(self, *parts: object) -> AbstractContextManager[None]:
        return seeded(self._device, self._charter.run.seed, self._name, *parts)

    @contextmanager
    def _training(self, model: Checkpoint) -> Iterator[None]:
        """Load `model` as the user built it, and turn a failure into a missed round."""
        self.adapter.load(model)
        for module, training in self._modes.items():
            module.training = training
        try:
            yield
        except Exception as error:
            raise TrainingError(f"training failed: {loading.describe_failure(error)}") from error
        finally:
            self.task.model.to(self._device).zero_grad()
