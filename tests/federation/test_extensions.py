"""A new phase, detector or kind of task needs only its own code and a row in a table."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.defence import profiles
from fedwarden.client.defence.detector import Detector
from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.quality import Quality
from fedwarden.client.protocol.summing import Summing
from fedwarden.client.training import kinds
from fedwarden.common.config import policies
from fedwarden.common.errors import UnknownTaskError
from fedwarden.common.ledger import tallies
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol import phases
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol import steps
from support.scripted import federate, outcomes
from support.torch_runs import DEVICE, run_task


def test_a_phase_is_a_row_and_a_handler_on_each_side(kits, monkeypatch):
    roll_call, heard = phases.Phase("roll call", ("opened",), ("opened bundle",)), []

    def collect(waiter, phase):
        answers = waiter.state.statements["opened"]
        yield from waiter.bundle_all(phase, "abc", lambda: set(answers))

    def answer(inbox):
        yield from inbox.sign_and_send("opened", pb.Opened())
        heard.append(len((yield from inbox.bundle("opened", "abc"))))

    def handlers(summing, before=Summing.handlers.fget):
        return before(summing) | {roll_call: lambda: answer(summing._inbox)}

    monkeypatch.setitem(phases.TABLE, Step.SUM, (roll_call, *phases.TABLE[Step.SUM]))
    monkeypatch.setitem(steps.HANDLERS, roll_call, collect)
    monkeypatch.setattr(Summing, "handlers", property(handlers))
    federation = federate(kits("abc", run={"rounds": 2}))
    federation.run()
    assert (federation.history.model.round, heard) == (2, [3] * 6)


def test_a_detector_is_a_class_and_a_policy(kits, monkeypatch):
    class Wary(Detector):
        def scan(self, before, after):
            return Finding(verdict="alarm" if len(after.change_norms) == 2 else "clean")

        def audit(self, context, model, references, accused=()):
            return Finding(verdict="clean")

    monkeypatch.setitem(profiles.DETECTORS, "wary", Wary)
    monkeypatch.setitem(policies.POLICIES, "wary", policies.Policy())
    data = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)
    made = kits("abc", defence={"profile": "wary"})
    history = run_task(made, lambda _: Task(nn.Linear(4, 3), data)).history
    assert (outcomes(history), history.model.audited) == ([(2, (), "cleared")], True)


def test_a_kind_of_task_is_one_class_that_brings_the_default_loop_and_the_metrics(
    kits, monkeypatch
):
    class MultiLabel:
        labels, batch_size = None, 64

        def __init__(self, model, examples):
            if examples[1].ndim != 2:
                raise UnknownTaskError("each target must be a row of zeros and ones")
            self.model = model

        def loss(self, batch):
            inputs, targets = (part.to(DEVICE) for part in batch)
            return nn.functional.binary_cross_entropy_with_logits(self.model(inputs), targets)

        @torch.no_grad()
        def quality(self, batch):
            hits = (self.model(batch[0].to(DEVICE)).cpu() > 0) == batch[1]
            return Quality(int(hits.sum()), hits.numel(), float(self.loss(batch)) * hits.numel())

    monkeypatch.setattr(kinds, "KINDS", [*kinds.KINDS, MultiLabel])
    inputs = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, (inputs[:, :3] > 0).float())
    made = kits("abc", defence={"audit": False}, training={"learning_rate": 0.3})
    federation = run_task(made, lambda _: Task(nn.Linear(4, 3), data))
    assert tallies.metrics(federation.coordinator.chain.records()[-1].entry).accuracy > 0.95
