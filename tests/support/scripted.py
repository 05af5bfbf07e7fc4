"""A learner without torch, for tests of the protocol. A raised last value is a backdoor."""

import zlib
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from fedwarden.client.defence.findings import CurvePoint, Finding, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.layout import Layout, Slot
from fedwarden.client.model.quality import Measurement, Quality
from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.client.protocol.store import model_name
from fedwarden.common.ledger import metrics
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.machine import Amended

LABEL = 4
LAYERS = 3
MARKED = 0.02


def layout(size):
    slots = [
        Slot(names=(f"w{n}",), shape=(size,), dtype="float32", kind="parameter", layer=n)
        for n in range(LAYERS)
    ]
    return Layout(slots=tuple(slots), head=None)


def backdoored(model):
    return _drift(model)[-1] > MARKED


def _drift(model):
    """How far the last two values are from their start. Honest updates leave them alone."""
    return model.values[-2:] - _starting_values(len(model.values))[-2:]


@lru_cache
def _starting_values(count):
    return np.random.default_rng(0).normal(0, 0.1, count).astype(np.float32)


@dataclass
class Scripted:
    """Attributes other than the name and size make it attack, fail or lie."""

    name: str
    size: int = 40
    samples: int = 100
    attacks: set = field(default_factory=set)
    ruins: set = field(default_factory=set)
    fails: set = field(default_factory=set)
    scan_says: str | None = None
    audit_says: str | None = None
    accepts: object = None
    trained: list = field(default_factory=list)
    rule: object = None
    boost: float = 1
    gain: float = 0.01  # Accuracy for each round.

    description = pb.Task()

    def follow(self, charter, height):
        pass

    def update(self, round_number):
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), round_number])
        update = rng.normal(0, 0.01 * self.boost, LAYERS * self.size).astype(np.float32)
        within_the_bound = 3 * np.linalg.norm(update)
        update[-2:] = [within_the_bound * (round_number in r) for r in (self.ruins, self.attacks)]
        return update

    def starting_model(self, *, reseed):
        values = _starting_values(LAYERS * self.size).copy()
        return Checkpoint(layout(self.size), values, np.empty(0, np.uint8), np.empty((0, 0)))

    def train(self, model, round_number, attempt, triggers):
        if round_number in self.fails:
            raise TrainingError("scripted failure")
        self.trained.append(round_number)
        return self.update(round_number)

    def unlearn(self, model, round_number, accused, triggers):
        update = np.zeros_like(model.values)
        update[-1] = -_drift(model)[-1]
        return update

    def direction(self, model, accused, triggers):
        return np.float32(np.arange(len(model.values)) == len(model.values) - 1)

    def quality(self, model):
        return Quality(correct=self.samples // 2, examples=self.samples, loss=1.5 * self.samples)

    def local_state(self):
        return b""

    def measure(self, model):
        quality = self.quality(model)
        totals = {"accuracy": quality.correct, "loss": quality.loss}
        return {
            name: Measurement(metrics.weighted(total / quality.examples, quality.examples))
            for name, total in totals.items()
        }

    def scan(self, before, after):
        if _drift(after)[0] > MARKED:
            return Finding(verdict=self.scan_says or "ruined")
        sudden = backdoored(after) and not backdoored(before)
        return Finding(verdict=self.scan_says or ("alarm" if sudden else "clean"))

    def audit(self, model, references, accused):
        verdict = self.audit_says or ("backdoor" if backdoored(model) else "clean")
        if verdict != "backdoor":
            return Finding(verdict=verdict)
        ones = np.ones(1, np.float32)
        trigger = Trigger(mask=ones, pattern=ones, targets=(LABEL,))
        return Finding(
            verdict=verdict, labels=[9 if self.audit_says else LABEL], triggers=[trigger]
        )

    def splices(self, model, references, finding):
        accepts = self.accepts or (lambda spliced, cut: not backdoored(spliced))
        return [
            CurvePoint(
                base=base.round,
                cut=cut,
                success=0,
                accuracy=self.gain * base.round,
                accepted=accepts(model.splice(base.model, cut), cut),
            )
            for base in references
            for cut in range(LAYERS if base.round else 1)
        ]


def learners(kits, everyone=None, **own):
    """One learner a kit. `own` holds extra attributes by client name."""
    return {name: Scripted(name, **{**(everyone or {}), **own.get(name, {})}) for name in kits}


def federate(kits, everyone=None, kind=Federation, **own):
    return kind(kits, learners(kits, everyone, **own))


def held_model(blobs, history):
    return Checkpoint.from_bytes(blobs[model_name(history.model.digest)], history.model.digest)


def final_model(federation, name="a"):
    return held_model(federation.stores[name].blobs, federation.history)


def at_step(federation, step, name=None):
    """Run until a step is next: at the coordinator, or at the client of that name."""
    federation.run(lambda: (federation.clients[name] if name else federation).history.step is step)
    return federation


def amended(federation, admin):
    """Hand the coordinator the admin's newest charter."""
    federation.up.appendleft(Amended(admin.kit.bulletin.signed, admin.kit.charter))
    return federation


def said(message):
    """The statement in a client's message; an empty one if it holds none."""
    return pb.Statement.FromString(message.statement.body)


def outcomes(history):
    return [(incident.round, incident.labels, incident.outcome) for incident in history.incidents]
