"""What fedwarden finds out about a user's model, and what it refuses."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.training import loading
from fedwarden.client.training.preparation import prepare
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import wording
from fedwarden.common.ledger.steps import Step
from support.odd_task import Odd
from support.torch_runs import DEVICE, audit_context, released, run_task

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
    adapter = prepare(Task(Odd(), DATA), DEVICE).adapter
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
    context = audit_context(task)
    adapter = context.adapter
    assert (adapter.layout.head, layers(adapter)["0.weight"]) == ("0.weight", 1)
    assert context.classifier.high.tolist() == [9] * 4


def test_a_task_that_the_audit_cannot_handle_has_its_layer_order_all_the_same():
    regression = TensorDataset(torch.randn(40, 4), torch.rand(40))
    found = layers(prepare(Task(Odd(labels=1), regression), DEVICE).adapter)
    assert found["first.weight"] < found["twin.weight"] < found["last.weight"]


@pytest.mark.parametrize(
    ("outputs", "start"), [(1, lambda t: prepare(t, DEVICE)), (3, audit_context)]
)
def test_start_up_leaves_no_trace_of_the_data_in_a_buffer(outputs, start):
    model = nn.Sequential(torch.ao.quantization.MinMaxObserver(), nn.Linear(4, outputs))
    start(Task(model, DATA, DATA))
    assert model[0].min_val == torch.inf


def test_a_holdout_label_that_the_model_lacks_is_left_out_of_the_metrics():
    holdout = TensorDataset(torch.randn(3, 4), torch.tensor([0, -1, 2]))
    prepared = prepare(Task(nn.Linear(4, 3), DATA, holdout), DEVICE)
    assert prepared.evaluator.reported(prepared.adapter.snapshot()).examples == 2


def test_the_federations_layer_order_prevails_over_a_sites_own():
    def adapter(order):
        model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))
        return prepare(Task(model, DATA, layers=order), DEVICE).adapter

    own, agreed = adapter(["0", "1"]), adapter(["1", "0"]).snapshot()
    own.load(agreed)
    assert own.snapshot().digest == agreed.digest


def test_unlabelled_examples_cost_neither_the_head_nor_the_metrics():
    labels = (torch.arange(40) % 3).masked_fill(torch.arange(40) < 10, -100)
    prepared = prepare(Task(nn.Linear(4, 3), TensorDataset(torch.randn(40, 4), labels)), DEVICE)
    assert prepared.adapter.layout.head == "weight"
    assert prepared.evaluator.reported(prepared.adapter.snapshot()).examples == 30


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def make_task(name):\n    return 1 / 0", r"ZeroDivisionError.*own.py, line 2"),
        ("import no_such_module", "importing .* failed: ModuleNotFoundError"),
        ("import sys\nsys.exit(0)", "importing .* failed: SystemExit"),
        (TASK + "Task(Linear(2, 2).requires_grad_(False), [(ones(2), 1)])", "nothing to train"),
        (TASK + "Task(Linear(2, 2), [(ones(2), 1)], local=['bais'])", "matches no tensor"),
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
        prepare(loading.build(loading.find(f"{tmp_path}/own.py:make_task"), "a", seed=0), DEVICE)


def test_a_regression_task_trains_with_the_defence_off(kits):
    def make_task(name):
        def train(model, round_number):
            model.bias.data += ord(name) - ord("a")

        model = nn.Linear(4, 1)
        nn.init.zeros_(model.bias)
        return Task(model, TensorDataset(torch.randn(9, 4), torch.rand(9)), train=train)

    federation = run_task(kits("abc", defence={"profile": "off"}), make_task)
    assert released(federation, nn.Linear(4, 1)).bias.item() == pytest.approx(3, rel=1e-5)


def test_sites_with_different_loaded_weights_halt_with_the_cause(kits):
    def make_task(name):
        model = nn.Linear(4, 3)
        nn.init.constant_(model.weight, ord(name))
        return Task(model, DATA)

    history = run_task(kits("abc"), make_task).history
    assert history.step is Step.HALTED
    assert "same starting model" in wording.halt_reason(history)
