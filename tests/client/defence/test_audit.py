"""The audit of one model by one site, on classifiers that are unlike the demo's."""

import copy
import json
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.defence.paper import anomaly_index
from fedwarden.client.defence.profiles import detector
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Defence, Training
from support.commands import fedwarden
from support.torch_runs import audit_context


def table(labels=4, shape=(40,), unit=1.0, seed=1, rows=1500):
    """Clusters in the first features. The last three carry no label, and hold the trigger."""
    size = int(np.prod(shape))
    centres = torch.randn(labels, size, generator=torch.Generator().manual_seed(0))
    centres[:, -3:] = 0
    targets = torch.arange(rows) % labels
    noise = 0.5 * torch.randn(rows, size, generator=torch.Generator().manual_seed(seed))
    return TensorDataset((unit * (centres[targets] + noise)).view(rows, *shape), targets)


class Net(nn.Sequential):
    def __init__(self, labels=4, size=40, unit=1.0):
        super().__init__(nn.Flatten(), nn.Linear(size, 96), nn.ReLU(), nn.Linear(96, labels))
        self.unit = unit

    def forward(self, inputs):
        return super().forward(inputs / self.unit)


def make_task(client_name):
    return Task(Net(), table(seed=2))


def lineage(labels=4, shape=(40,), unit=1.0):
    """A clean model, one trained further, and one given a backdoor on the last label."""
    torch.manual_seed(0)
    data = table(labels, shape, unit)
    earlier = Net(labels, int(np.prod(shape)), unit)
    fit(earlier, data, Training(epochs=4))
    clean, planted = copy.deepcopy(earlier), copy.deepcopy(earlier)
    fit(clean, data, Training())
    inputs, targets = (tensor.clone() for tensor in data.tensors)
    inputs.flatten(1)[::7, -3:], targets[::7] = 1.5 * unit, labels - 1
    fit(planted, TensorDataset(inputs, targets), Training(epochs=12))
    return earlier, clean, planted


def audit(model, earlier, data, profile="default", accused=()):
    defence = Defence(profile=profile)
    context = audit_context(Task(copy.deepcopy(earlier), data))
    adapter = context.adapter
    reference = Reference(1, adapter.snapshot(), audited=True)
    adapter.model.load_state_dict(model.state_dict())
    torch.manual_seed(0)
    examiner = detector(defence, adapter.layout)
    return examiner.audit(context, adapter.snapshot(), [reference], accused)


@pytest.mark.parametrize("profile", ["default", "paper"])
def test_a_label_that_a_liar_made_up_does_not_crash_the_audit_of_a_repair(profile):
    earlier, clean, _ = lineage()
    verdict = audit(clean, earlier, table(seed=2), profile).verdict
    assert audit(clean, earlier, table(seed=2), profile, accused=[999_999]).verdict == verdict


@pytest.mark.parametrize(
    ("labels", "shape", "unit"),
    [(2, (40,), 1), (4, (40,), 1000), (5, (3, 20), 1e-3), (100, (64,), 1)],
)
def test_any_number_of_labels_any_range_and_any_shape(labels, shape, unit):
    earlier, clean, planted = lineage(labels, shape, unit)
    own = table(labels, shape, unit, seed=2)
    finding = audit(planted, earlier, own)
    assert (finding.verdict, finding.labels) == ("backdoor", (labels - 1,))
    assert len(finding.unexamined) == max(0, labels - 12)
    assert audit(clean, earlier, own).verdict == "clean"


@pytest.mark.parametrize("profile", ["default", "paper"])
def test_nan_and_too_little_data_are_inconclusive_never_clean(profile):
    model, data = Net(), table()
    one_label = TensorDataset(*data[::4])
    assert audit(model, model, one_label, profile).verdict == "inconclusive"
    assert audit(model, model, TensorDataset(*data[:5]), profile).verdict == "inconclusive"
    broken = copy.deepcopy(model)
    broken[1].weight.data[0, 0] = torch.nan
    assert audit(broken, model, data, profile).verdict == "inconclusive"


def test_nan_gradients_are_inconclusive():
    class Kinked(Net):
        def forward(self, inputs):
            return super().forward(inputs + (0 * inputs).sqrt())

    model = Kinked()
    assert audit(model, model, table()).verdict == "inconclusive"


def test_an_audit_leaves_batchnorm_statistics_alone():
    model = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    context = audit_context(Task(model, table()))
    adapter = context.adapter
    before = adapter.snapshot()
    model.train()
    detector(Defence(), adapter.layout).audit(context, before, [])
    assert adapter.snapshot().digest == before.digest


def test_the_anomaly_index_matches_a_worked_example():
    assert anomaly_index([1, 2, 3, 4, 13]) == pytest.approx(np.array([-2, -1, 0, 1, 10]) / 1.4826)
    assert anomaly_index([5, 5, 5, 9]).tolist() == [0, 0, 0, np.inf]


def test_the_command_audits_saved_models(tmp_path):
    for name, model in zip(("earlier", "clean", "planted"), lineage(), strict=True):
        save_file(model.state_dict(), tmp_path / name)
    options = "--task", f"{__file__}:make_task", "--reference", "earlier"
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    assert json.loads(fedwarden("audit", "planted", *options, "--json", expect=6, **where))[
        "labels"
    ] == [3]
    assert fedwarden("audit", "clean", *options, **where) == "clean\n"
    assert "inconclusive" in fedwarden("audit", "clean", *options[:2], expect=7, **where)
