"""The examples for real data sets, on small made-up files of the same form."""

import json
import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from torch import nn
from transformers import AutoModelForSequenceClassification

from fedwarden.client import Task
from fedwarden.client.tools.export import export
from fedwarden.client.training import loading
from fedwarden.common.ledger import summary
from fedwarden.common.monitoring.exporters import Prometheus, TensorBoard
from support.commands import ROOT, fedwarden, status
from support.torch_runs import run_task, save

HOSPITALS = "cleveland,hungarian,switzerland,va"


@pytest.fixture
def data(tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    monkeypatch.setenv("DATA", str(folder))
    return folder


def latest(federation):
    return summary.latest_metrics(federation.history, federation.coordinator.chain.certificates)


@pytest.mark.parametrize("example", ["heart", "membranes", "lora"])
def test_the_task_file_is_short(example):
    assert len((ROOT / f"examples/{example}.py").read_text().splitlines()) < 40


def test_heart_disease_through_the_commands_shows_its_auroc_everywhere(data, tmp_path):
    rng, out = np.random.default_rng(0), tmp_path / "out"
    for name in HOSPITALS.split(","):
        lines = ["\ufeffage,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,y"]
        for ill in rng.integers(2, size=150):
            # Cleveland's is the common copy, with other codes and the outcome turned round.
            pain, outcome = (
                (3 - 3 * ill, 1 - ill) if name == "cleveland" else (1 + 3 * ill, 2 * ill)
            )
            lines.append(f"{rng.integers(40, 70)},1,{pain},130,220,0,1,140,0,1,?,?,?,{outcome}")
        (data / f"processed.{name}.data").write_text("\n".join([*lines, "?," * 13 + "1"]))
    task = f"{ROOT}/examples/heart.py"
    fedwarden("simulate", "--task", task, "--clients", HOSPITALS, "--rounds", 8, "--out", out)
    auroc = status(out / "kits/coordinator")["metrics"]["auroc"]
    assert auroc > 0.95
    rows = list(map(json.loads, (out / "kits/va/state/metrics.jsonl").read_text().splitlines()))
    assert (rows[-1]["metrics"]["auroc"], rows[-1]["on_training_data"]) == (auroc, [])
    log = (out / "logs/va.log").read_text()
    assert "the inferred loss is binary cross-entropy" in log
    assert re.search(r"round 8/8: .*auroc.*\n.*at this site: auroc", log)
    assert f"auroc {auroc:.4g}" in fedwarden("status", out / "kits/va")
    assert f"<td>auroc</td><td>{auroc:.4g}</td>" in (out / "report.html").read_text()


def test_a_monai_unet_learns_and_its_dice_reaches_the_exporters(data, kits, tmp_path):
    rng = np.random.default_rng(0)
    for part in ("image", "label"):
        (data / part).mkdir()
    for number in range(30):
        cells = np.kron(rng.random((8, 8)) > 0.4, np.full((8, 8), 255)).astype(np.uint8)
        Image.fromarray(cells).save(data / f"label/{number}.png")
        Image.fromarray(cells // 2 + 60).save(data / f"image/{number}.png")
    made = kits("abc", run={"rounds": 6}, training={"learning_rate": 0.1, "batch_size": 2})
    federation = run_task(made, loading.find(f"{ROOT}/examples/membranes.py"))
    dice = latest(federation).values["dice"]
    assert dice > 0.9
    row = {
        "round": 1,
        "cohort": [],
        "left_out": [],
        "scan": "clean",
        "accuracy": None,
        "loss": None,
    }
    board, served = TensorBoard(tmp_path / "events"), Prometheus("0")
    for exporter in (board, served):
        exporter.certified(
            federation.history, [row | {"metrics": {"dice": dice}, "on_training_data": ["dice"]}]
        )
        exporter.close()
    events = next((tmp_path / "events").iterdir()).read_bytes()
    assert b"on_training_data/dice" in events
    assert np.float32(dice).tobytes() in events
    (sample,) = served._metrics.collect()[0].samples
    assert (sample.labels, sample.value) == ({"name": "dice", "training_data": "true"}, dice)


def test_lora_moves_only_its_adapter_and_peft_loads_the_export(data, kits, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    except OSError:
        pytest.skip("the pretrained weights are out of reach")
    words = [("a dull film", 0), ("a truly wonderful film", 1)] * 12
    for part in ("train", "dev"):
        (data / f"{part}.tsv").write_text("".join(f"{text}\t{n}\n" for text, n in words))
    made = kits("abc", training={"optimizer": "adamw", "steps": 3})
    federation = run_task(made, loading.find(f"{ROOT}/examples/lora.py"))
    assert latest(federation).values["accuracy"] == 1
    assert federation.history.start.values < 80_000
    assert sum(map(len, federation.stores["a"].blobs.values())) < 3 << 20
    export(save(federation, "a"), tmp_path / "adapter_model.safetensors", trained_only=True)
    learner, inputs = federation.learners["a"], {"input_ids": torch.tensor([[101, 1037, 102]])}
    learner.adapter.load(federation.model("a"))
    loaded, trained = PeftModel.from_pretrained(base, tmp_path), learner.task.model.cpu().eval()
    torch.testing.assert_close(loaded(**inputs).logits, trained(**inputs).logits)


def test_an_adapter_holds_whatever_else_has_trained(kits, tmp_path):
    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))

    def make_task(_):
        model = get_peft_model(base(), LoraConfig(target_modules=["0"]))
        model.base_model.model[2].requires_grad_()
        return Task(model, list(zip(inputs, inputs[:, :3].argmax(1), strict=True)))

    inputs = torch.randn(40, 4)
    federation = run_task(kits("abc"), make_task)
    export(save(federation, "a"), tmp_path / "adapter_model.safetensors", trained_only=True)
    (learner := federation.learners["a"]).adapter.load(federation.model("a"))
    loaded = PeftModel.from_pretrained(base(), tmp_path, torch_device="cpu").eval()
    torch.testing.assert_close(loaded(inputs), learner.task.model.cpu().eval()(inputs))
