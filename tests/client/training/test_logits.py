"""A model that returns probabilities trains as it would without its softmax."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.defence import hardening
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.training.classification import CrossEntropy
from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Training
from support.torch_runs import audit_context, released, run_task

ENDINGS = {
    "softmax": lambda logits, _: logits.softmax(1),
    "functional softmax": lambda logits, _: nn.functional.softmax(logits, dim=-1),
    "widened": lambda logits, _: logits.softmax(1).float(),
    "log-softmax": lambda logits, _: logits.log_softmax(1),
    "written out": lambda logits, _: logits.exp() / logits.exp().sum(1, keepdim=True),
    "in evaluation only": lambda logits, training: logits if training else logits.softmax(1),
}


class Net(nn.Module):
    def __init__(self, ending=None):
        super().__init__()
        self.body, self.ending = (
            nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 10)),
            ending,
        )

    def forward(self, inputs):
        logits = self.body(inputs)
        return ENDINGS[self.ending](logits, self.training) if self.ending else logits


def blobs(seed, unit=1):
    centres = torch.randn(10, 12, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(300) % 10
    noise = torch.randn(300, 12, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(unit * (centres[labels] + noise), labels)


def trained(ending, train):
    torch.manual_seed(0)
    model = Net(ending)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    train(model)
    return nn.utils.parameters_to_vector(model.parameters()).detach() - start


def assert_as_without(ending, train, tolerance=1e-3):
    plain = trained(None, train)
    assert (trained(ending, train) - plain).norm() < tolerance * plain.norm()


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_default_loop_applies_no_second_softmax(ending):
    assert_as_without(ending, lambda model: fit(model, blobs(1), Training(epochs=2)))


@pytest.mark.parametrize("ending", ["softmax", "widened"])
def test_nor_does_it_in_bfloat16(ending):
    settings = Training(precision="bfloat16")
    assert_as_without(ending, lambda model: fit(model, blobs(1), settings), tolerance=0.02)


def test_nor_does_training_against_a_trigger():
    mask = np.float32(np.arange(12) == 0)
    triggers = [Trigger(mask=mask, pattern=mask, targets=(3,) * 10)]

    def harden(model):
        context = audit_context(Task(model, blobs(1)))
        hardening.harden(context, triggers, Training())
        model.cpu()

    assert_as_without("softmax", harden)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_nor_does_compiling_hide_the_softmax():
    def train(model):
        fit(torch.compile(model, backend="aot_eager"), blobs(1), Training())

    assert_as_without("softmax", train)


def test_a_softmax_in_evaluation_only_is_undone_after_training_too():
    model, batch = Net("in evaluation only"), blobs(1).tensors
    loss = CrossEntropy(model)
    in_training = loss(batch)
    model.eval()
    torch.testing.assert_close(loss(batch), in_training)


@pytest.mark.parametrize("unit", [1, 1000])  # Raw features make most probabilities underflow.
def test_a_federation_reaches_the_same_model_with_and_without_the_softmax(kits, unit):
    made = kits("abc", training={"learning_rate": 0.01 / unit**2}, defence={"profile": "off"})

    def result(ending):
        federation = run_task(made, lambda name: Task(Net(ending), blobs(ord(name), unit)))
        return released(federation, Net()).state_dict()

    torch.testing.assert_close(result("softmax"), result(None), rtol=0, atol=2e-6)
