"""What fedwarden finds out about a user's model, and what it refuses."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.learner import inspect
from fedwarden.client.model.checkpoint import BadCheckpointError, Checkpoint
from fedwarden.client.training import loading
from fedwarden.client.training.adapter import state_dict
from fedwarden.common.config.settings import Defence
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger.history import Step
from support.odd_task import Odd
from support.torch_runs import DEVICE, released, run_task

TASK = """
from torch import ones
from torch.nn import Linear
from fedwarden.client import Task
def make_task(name):
    return """
DATA = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)


def layers(adapter):
    return {name: slot.layer for slot in adapter.layout.slots for name in slot.names}


def test_layers_follow_the_calls_and_normalisation_joins_its_layer():
    adapter, _ = inspect(Task(Odd(), DATA), Defence(), DEVICE)
    found = layers(adapter)
    assert (
        found["first.weight"]
        == found["norm.running_var"]
        < found["twin.weight"]
        < found["last.bias"]
    )
    assert adapter.layout.head == "last.weight"


def test_layers_head_and_range_can_be_stated():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))
    task = Task(model, DATA, head="0", layers=["1", "0"], input_range=(-9, 9))
    adapter, context = inspect(task, Defence(), DEVICE)
    assert (adapter.layout.head, layers(adapter)["0.weight"]) == ("0.weight", 1)
    assert context.classifier.high.tolist() == [9] * 4


def test_a_splice_takes_buffers_with_their_layer():
    adapter, _ = inspect(Task(Odd(), DATA), Defence(), DEVICE)
    clean = adapter.snapshot()
    suspect = Checkpoint(clean.layout, clean.values + 1, clean.fixed, clean.steps)
    spliced = state_dict(suspect.splice(clean, layers(adapter)["twin.weight"]))
    assert torch.equal(spliced["norm.running_mean"], state_dict(suspect)["norm.running_mean"])
    assert torch.equal(spliced["twin.weight"], state_dict(clean)["twin.weight"])


def test_variances_stay_positive_and_buffers_stay_out_of_the_step_sizes():
    start = inspect(Task(Odd(), DATA), Defence(), DEVICE)[0].snapshot()
    total = np.zeros(len(start.values), np.int32)
    for slot, span in start.layout.averaged:
        total[span] = -(2**22) * (slot.kind != "parameter")
    after = start.advance(total, np.full(len(start.layout.sizes), 8, np.float32), rate=0.5)
    assert (state_dict(after)["norm.running_var"] > 0).all()
    assert (state_dict(after)["norm.running_mean"] == -8).all()
    assert not after.steps.any()


def test_a_checkpoint_opens_only_under_its_digest():
    start = inspect(Task(Odd(), DATA), Defence(), DEVICE)[0].snapshot()
    content = start.to_bytes()
    assert Checkpoint.from_bytes(content, start.digest).layout == start.layout
    for bad in (b"", content[:-1], content[:-1] + b"?", b"\x80\x04K\x01."):
        with pytest.raises(BadCheckpointError):
            Checkpoint.from_bytes(bad, start.digest)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task(nn.Linear(4, 1), DATA), r"audit cannot handle.*logits of shape \(batch, labels\)"),
        (Task(nn.Linear(4, 2), DATA), "data does not fit its model: .*has the label 2"),
        (Task(nn.Linear(5, 3), DATA), "running the model on a batch"),
        (
            Task(nn.Linear(4, 3), DATA, TensorDataset(torch.ones(9, 5), torch.ones(9))),
            "holdout does not fit",
        ),
        (Task(nn.Linear(4, 3), TensorDataset(torch.randn(9, 4), torch.rand(9))), "whole number"),
        (Task(nn.Linear(4, 3), TensorDataset(torch.randn(9, 4))), "must be a pair"),
        (
            Task(nn.EmbeddingBag(9, 3), TensorDataset(torch.ones(9, 4).long(), torch.ones(9))),
            "continuous",
        ),
    ],
)
def test_a_model_that_the_audit_cannot_handle_is_refused_unless_it_is_off(task, message):
    with pytest.raises(SetupError, match=message):
        inspect(task, Defence(), DEVICE)
    assert inspect(task, Defence(audit=False), DEVICE)[0].layout.slots


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def make_task(name):\n    return 1 / 0", r"ZeroDivisionError.*own.py, line 2"),
        ("import no_such_module", "importing .* failed: ModuleNotFoundError"),
        ("x = 1", "has no function make_task"),
        ("def make_task(name):\n    return None", "must return Task.*not None"),
        (TASK + "Task(Linear(2, 2), (ones(5, 2), ones(5)))", "use TensorDataset"),
        (
            TASK + "Task(Linear(2, 2), [(ones(2), 1)], train=lambda model: 0)",
            r"train\(model, round_",
        ),
    ],
)
def test_a_faulty_task_file_is_explained(tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(SetupError, match=message):
        loading.build(loading.find(f"{tmp_path}/own.py:make_task"), "a", seed=0)


def test_a_regression_task_trains_with_the_defence_off(kits):
    def make_task(name):
        def train(model, round_number):
            model.bias.data += ord(name) - ord("a")

        model = nn.Linear(4, 1)
        nn.init.zeros_(model.bias)
        return Task(model, TensorDataset(torch.randn(9, 4), torch.rand(9)), train=train)

    federation = run_task(kits("abc", defence={"profile": "off"}), make_task)
    assert released(federation, nn.Linear(4, 1)).bias.item() == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("needs_reseeding", [False, True])
def test_a_users_own_random_numbers_do_not_come_from_the_public_seed(kits, needs_reseeding):
    drawn = []

    def train(model, round_number):
        drawn.append(torch.cuda.initial_seed() if model.bias.is_cuda else torch.initial_seed())

    def make_task(name):
        torch.rand(ord(name) * needs_reseeding)
        return Task(nn.Linear(4, 3), DATA, train=train)

    made = kits("abc", run={"seed": 5, "rounds": 1}, defence={"profile": "off"})
    run_task(made, make_task)
    assert len(drawn) == 3
    assert 5 not in drawn


def test_sites_with_different_loaded_weights_halt_with_the_cause(kits):
    def make_task(name):
        model = nn.Linear(4, 3)
        nn.init.constant_(model.weight, ord(name))
        return Task(model, DATA)

    history = run_task(kits("abc"), make_task).history
    assert history.step is Step.HALTED
    assert "same starting model" in history.halt_reason
