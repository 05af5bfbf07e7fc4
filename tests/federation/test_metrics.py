"""A task's own metrics, pooled under masks."""

import math

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAUROC, BinaryStatScores

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.common.ledger import metrics, tallies
from support.torch_runs import DEVICE, released, run_task

SIZES = {"a": 50, "b": 100, "c": 150}


def patients(name):
    """Each site has its own share of positives, so that a mean of AUROCs is not the pooled one."""
    inputs = torch.randn(SIZES[name], 4, generator=torch.Generator().manual_seed(ord(name)))
    inputs[:, 0] += 1.5 * (ord(name) - ord("b"))
    return inputs[:, :3], (inputs[:, 0] + inputs[:, 3] > 0).long()


def scored(model, inputs, labels, kept):
    with torch.no_grad():
        chances = model(inputs.to(model.weight.device))[:, 0].sigmoid().cpu()
    for metric in kept.values():
        metric.update(chances, labels)
    return kept


def every_metric():
    return {
        "auroc": BinaryAUROC(thresholds=200),
        "counts": BinaryStatScores(),
        "mse": torchmetrics.MeanSquaredError(),
        "unbinned": BinaryAUROC(),
    }


def make_task(name):
    kept = every_metric()  # Made once, and never reset.

    def evaluate(model):
        plain = {"tiny": 1e-9 * SIZES[name], "missing": math.nan if name == "a" else -1e15}
        return scored(model, *patients(name), kept) | plain

    return Task(nn.Linear(3, 1), TensorDataset(*patients(name)), evaluate=evaluate)


def test_states_are_pooled_exactly_and_numbers_by_weight_and_no_share_shows_a_sites_own(kits):
    federation = run_task(kits("abc"), make_task)
    record = [r for r in federation.coordinator.chain.records() if r.is_round][-1]
    model, values = released(federation, nn.Linear(3, 1)), record.metrics.values
    everyone = scored(
        model, *map(torch.cat, zip(*map(patients, SIZES), strict=True)), every_metric()
    )
    assert values["auroc"] == pytest.approx(everyone["auroc"].compute().item(), abs=1e-6)
    assert values["mse"] == pytest.approx(everyone["mse"].compute().item(), rel=1e-5)
    assert [values[f"counts/{n}"] for n in range(5)] == everyone["counts"].compute().tolist()
    own = {n: scored(model, *patients(n), every_metric())["unbinned"].compute() for n in SIZES}
    assert values["unbinned"] == pytest.approx(
        sum(own[n].item() * SIZES[n] for n in SIZES) / 300, 1e-4
    )
    assert abs(values["unbinned"] - values["auroc"]) > 0.01
    assert values["tiny"] == pytest.approx(1e-9 * sum(n * n for n in SIZES.values()) / 300)
    assert values["missing"] == pytest.approx(-1e15)
    assert record.metrics.on_training_data == ("accuracy", "loss")
    words = [
        w for says in tallies.statements(record.entry) for s in says.scan.shares for w in s.masked
    ]
    assert min(words) > 2**32


def last_figures(kits, evaluate):
    def make_task(name):
        return Task(
            nn.Linear(3, 1), TensorDataset(*patients(name)), evaluate=lambda _: evaluate(name)
        )

    records = run_task(kits("abc", run={"rounds": 1}), make_task).coordinator.chain.records()
    return next(record.metrics.values for record in records if record.is_round)


def test_the_pooled_figure_has_too_few_digits_to_be_split_into_the_sites_fractions(kits):
    recalls = {"a": 7 / 13, "b": 3 / 17, "c": 18 / 19}
    found = last_figures(kits, lambda name: {"recall": recalls[name], "count": 123_457})
    assert found["recall"] == pytest.approx((0.5385 + 2 * 0.1765 + 3 * 0.9474) / 6, abs=1e-12)
    assert found["count"] == 123_457


def test_a_site_whose_predictions_are_nan_does_not_count_as_perfect(kits):
    def evaluate(name):
        error = torchmetrics.MeanSquaredError()
        error.update(torch.tensor([math.nan if name == "a" else 2.0]), torch.zeros(1))
        return {"mse": error}

    assert last_figures(kits, evaluate)["mse"] == 4


def test_start_up_says_which_metrics_can_only_be_averaged(kits):
    (note,) = TorchLearner(make_task, kits("abc")["a"], DEVICE, rehearse=True).notes
    assert note.startswith("the states of unbinned do not add up")


def test_an_evaluation_that_fails_in_mid_run_costs_only_its_own_figures(kits, caplog):
    def failing(name):
        return Task(
            nn.Linear(3, 1),
            TensorDataset(*patients(name)),
            evaluate=lambda _: {"x": 1 / (name != "b")},
        )

    records = run_task(kits("abc"), failing).coordinator.chain.records()
    assert [list(r.metrics.values) for r in records if r.is_round] == [["accuracy", "loss"]] * 3
    assert "the task's evaluate failed: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("flipped", ["", "a"])
def test_a_site_that_does_far_worse_than_the_others_is_told(kits, caplog, flipped):
    def make_task(name):
        inputs = patients(name)[0]
        return Task(nn.Linear(3, 1), TensorDataset(inputs, (inputs[:, 1] > 0) ^ (name == flipped)))

    run_task(kits("abc", run={"rounds": 1}, training={"learning_rate": 1}), make_task)
    assert caplog.text.count("the model does far worse at this site: accuracy") == len(flipped)


@given(st.lists(st.floats(-1e20, 1e20), min_size=1, max_size=127))
def test_real_numbers_add_up_word_by_word(values):
    words = [sum(column) for column in zip(*map(metrics.encode, values), strict=True)]
    assert all(abs(word) < 2**63 for word in words)
    assert metrics.decode_all(words) == [pytest.approx(math.fsum(values), abs=1e-12)]
