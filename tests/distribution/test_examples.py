"""Every example, on the sample data, through the encrypted path."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torchvision import models

from fedwarden.client.training import loading
from support.commands import ROOT, fedwarden
from support.torch_runs import released, run_task


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    subprocess.run([sys.executable, ROOT / "examples/make_sites.py"], cwd=folder, check=True)
    return folder


def trained(kits, example):
    make_task = loading.find(f"{ROOT}/examples/{example}.py")
    federation = run_task(kits("abc", run={"rounds": 5}), make_task)
    rounds = [record for record in federation.coordinator.chain.records() if record.is_round]
    assert rounds[-1].metrics.values["accuracy"] > 0.8
    assert (federation.history.model.round, federation.history.model.audited) == (5, True)
    assert not federation.history.suspects.ranked
    return federation, make_task("a").model


@pytest.mark.parametrize("example", ["tabular", "image_folder"])
def test_an_example_learns(kits, sample, monkeypatch, example):
    monkeypatch.chdir(sample)
    trained(kits, example)


@pytest.mark.long
def test_fine_tuning_leaves_the_pretrained_backbone_as_it_was(kits, sample, monkeypatch):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        pytest.skip("the pretrained weights are out of reach")
    monkeypatch.chdir(sample)
    federation, model = trained(kits, "fine_tune")
    before = {name: tensor.clone() for name, tensor in model.backbone.state_dict().items()}
    after = released(federation, model).backbone.state_dict()
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_a_custom_loop_with_workers_and_mixed_precision_in_real_processes(sample, tmp_path):
    task = ROOT / "examples/custom_loop.py"
    fedwarden("simulate", "--task", task, "--out", tmp_path, cwd=sample)
    last = (tmp_path / "kits/a/state/metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["accuracy"] > 0.8


def test_no_code_with_a_site_that_lacks_a_label_exports_to_plain_torchvision(sample, tmp_path):
    sites = shutil.copytree(sample / "sites", tmp_path / "sites")
    shutil.rmtree(sites / "b/bag")
    settings = "--model", "squeezenet1_1", "--rounds", 1, "--set", "images.size=32"
    output = fedwarden("simulate", "--images", sites, *settings, cwd=tmp_path)
    assert "round 1/1: 3 updates summed" in output
    assert "0 bag, 80 sandal" in (tmp_path / "simulation/logs/b.log").read_text()
    path = tmp_path / "simulation/model.safetensors"
    models.squeezenet1_1(num_classes=3).load_state_dict(load_file(path))
    with safe_open(path, "pt") as exported:
        agreed = json.loads(exported.metadata()["fedwarden.images"])
    assert agreed["labels"] == ["bag", "sandal", "trouser"]
