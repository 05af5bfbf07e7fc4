"""A new phase, detector or kind of task needs only its own code and a row in a table."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.defence import profiles
from fedwarden.client.defence.detector import Detector
from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.quality import Quality
from fedwarden.client.protocol.summing import Summing
from fedwarden.client.training import objectives
from fedwarden.common.config import policies
from fedwarden.common.errors import UnknownTaskError
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol import phases
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol import steps
from support.scripted import federate, outcomes
from support.torch_runs import released, run_task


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
    class Poisson:
        name, labels, softmax_axis, has_accuracy = "Poisson deviance", None, None, False

        def __init__(self, output, target, sigmoid):
            if target.is_floating_point() or target.max() < 2:
                raise UnknownTaskError

        def loss(self, output, target):
            return nn.functional.poisson_nll_loss(output[:, 0], target)

        def quality(self, output, target):
            return Quality(0, len(target)).with_loss(float(self.loss(output, target)))

    monkeypatch.setattr(objectives, "OBJECTIVES", [Poisson, *objectives.OBJECTIVES])
    inputs = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, (1 + inputs[:, 0] / 2).exp().round().long())
    federation = run_task(kits("abc", run={"rounds": 8}), lambda _: Task(nn.Linear(4, 1), data))
    assert federation.history.start.task.loss == "Poisson deviance"
    assert released(federation, nn.Linear(4, 1)).weight[0, 0].item() == pytest.approx(0.5, abs=0.05)
    assert list(federation.coordinator.chain.records()[-1].metrics.values) == ["loss"]
