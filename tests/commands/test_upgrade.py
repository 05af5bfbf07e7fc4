"""Kits that an earlier release stored open whole, and their run goes on."""

import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedwarden.common import storage
from fedwarden.common.kit import Kit
from fedwarden.common.ledger.history import Step
from fedwarden.lab.federation import COORDINATOR, Federation, MemoryStore
from support.commands import ROOT, fedwarden, status
from support.scripted import Scripted, final_model, learners, outcomes


@pytest.fixture(params=["0.1.0"])
def study(request, tmp_path):
    with tarfile.open(ROOT / f"tests/data/kits-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def average(*rounds):
    return sum(np.mean([Scripted(name).update(n) for name in "abc"], axis=0) for n in rounds)


def test_the_commands_read_them(study):
    assert "7 ledger entries and 3 stored models" in fedwarden("verify", study / "a")
    assert status(study / "a")["incidents"][0]["outcome"] == "repaired"
    fedwarden("report", study / "a", study / "report.html")
    assert "repaired" in (study / "report.html").read_text()
    fedwarden("export", study / "a", study / "model.safetensors")
    start = Scripted("a").starting_model(reseed=False).values
    first_layer = (start + average(1, 2))[:40]
    assert load_file(study / "model.safetensors")["w0"] == pytest.approx(first_layer, abs=1e-6)


def test_the_run_resumes_in_the_middle_of_a_screened_round(study):
    kits = {name: Kit.open(study / name, "client") for name in "abc"}
    states = {name: study / name / "state" for name in (COORDINATOR, *kits)}
    stores = {
        name: MemoryStore(storage.read_ledger(state), dict(storage.Vault(state)))
        for name, state in states.items()
    }
    federation = Federation(kits, learners(kits), stores)
    federation.run()
    history = federation.history
    assert (history.step, history.model.round) == (Step.FINISHED, 5)
    assert outcomes(history) == [(2, (4,), "repaired")]
    expected = Scripted("a").starting_model(reseed=False).values + average(1, 2, 3, 4, 5)
    assert final_model(federation).values[:40] == pytest.approx(expected[:40], abs=1e-6)
