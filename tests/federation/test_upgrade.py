"""Kits that an earlier release stored open whole, and their run goes on."""

import json
import tarfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedwarden.client.training import loading
from fedwarden.client.training.adapter import state_dict
from fedwarden.common.ledger import metrics
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.governing import Admin
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage import disk
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.lab.local.federation import COORDINATOR, Federation, MemoryStore
from fedwarden.lab.local.processes import free_port
from fedwarden.server.protocol.machine import Amended
from support.commands import ROOT, Parties, fedwarden, status
from support.scripted import Scripted, final_model, learners, outcomes
from support.torch_runs import torch_learners


def unpack(release, folder):
    with tarfile.open(ROOT / f"tests/data/kits-{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def resume(study, make_learners, rounds=None):
    """Run the stored parties in one process, for more `rounds` if they had none left."""
    admin = Admin(study)
    admin.renew()  # The stored TLS certificates expire.
    if rounds:
        admin.draft["run"]["rounds"] = rounds
        admin.sign()
    kits = {name: Kit.open(study / name, "client") for name in admin.kit.charter.roster}
    states = {name: study / name / "state" for name in (COORDINATOR, *kits)}
    stores = {
        name: MemoryStore(disk.read_ledger(state), dict(BlobStore(state)))
        for name, state in states.items()
    }
    federation = Federation(kits, make_learners(kits), stores)
    federation.up.appendleft(Amended(admin.kit.bulletin.signed, admin.kit.charter))
    federation.run()
    return federation


def average(*rounds):
    return sum(np.mean([Scripted(name).update(n) for name in "abc"], axis=0) for n in rounds)


def test_the_commands_read_a_kit_of_0_1_0(tmp_path):
    study = unpack("0.1.0", tmp_path)
    assert "7 ledger entries and 3 stored models" in fedwarden("verify", study / "a")
    assert status(study / "a")["incidents"][0]["outcome"] == "repaired"
    fedwarden("report", study / "a", study / "report.html")
    assert "repaired" in (study / "report.html").read_text()
    fedwarden("export", study / "a", study / "model.safetensors")
    start = Scripted("a").starting_model(reseed=False).values
    first_layer = (start + average(1, 2))[:40]
    assert load_file(study / "model.safetensors")["w0"] == pytest.approx(first_layer, abs=1e-6)


def test_a_run_of_0_1_0_resumes_while_a_screened_round_is_being_certified(tmp_path):
    federation = resume(unpack("0.1.0", tmp_path), learners)
    history = federation.history
    assert (history.step, history.model.round) == (Step.FINISHED, 5)
    assert outcomes(history) == [(2, (4,), "repaired")]
    expected = Scripted("a").starting_model(reseed=False).values + average(1, 2, 3, 4, 5)
    assert final_model(federation).values[:40] == pytest.approx(expected[:40], abs=1e-6)


@pytest.fixture
def stored(tmp_path):
    return unpack("0.2.0", tmp_path)


@pytest.mark.parametrize("run", ["repaired", "stopped", "screened", "halted"])
def test_a_kit_of_0_2_0_verifies_and_has_the_status_that_it_had(stored, run):
    before, now = json.loads((stored / f"{run}.json").read_text()), status(stored / run / "a")
    del before["waiting"]
    assert {key: now[key] for key in before} == before
    for party in ("a", COORDINATOR):
        assert before["ledger_head"] in fedwarden("verify", stored / run / party)


@pytest.mark.parametrize("run", ["repaired", "stopped", "screened"])
def test_a_kit_of_0_2_0_exports_the_same_model(stored, run):
    fedwarden("export", stored / run / "b", stored / "model.safetensors")
    before, now = (load_file(stored / f"{name}.safetensors") for name in (run, "model"))
    torch.testing.assert_close(now, before, rtol=0, atol=0)


def test_a_kit_of_0_2_0_that_lost_its_training_does_not_export_the_starting_model(stored):
    output = fedwarden("export", stored / "halted/a", stored / "model.safetensors", expect=4)
    assert "the audit of round 3 reached no majority" in output
    assert not (stored / "model.safetensors").exists()


def test_the_report_on_a_kit_of_0_2_0_shows_its_trigger_and_its_repair(stored):
    fedwarden("report", stored / "repaired/a", stored / "report.html")
    page = (stored / "report.html").read_text()
    for shown in ("backdoor repaired", "The recovered trigger", "The splice curve"):
        assert shown in page


@pytest.mark.parametrize(("run", "rounds"), [("repaired", 13), ("screened", 6), ("halted", 5)])
def test_an_ended_run_of_0_2_0_goes_on_under_a_longer_charter(stored, run, rounds):
    make_task = loading.find(str(stored / "task.py"))
    federation = resume(stored / run, lambda kits: torch_learners(kits, make_task), rounds)
    history = federation.history
    assert (history.step, history.model.round) == (Step.FINISHED, rounds)
    assert history.model.audited
    task = make_task("unseen")
    task.model.load_state_dict(state_dict(final_model(federation)))
    inputs, labels = task.data.tensors
    assert (task.model(inputs).argmax(1) == labels).float().mean() > 0.99


def test_a_run_of_0_2_0_that_was_killed_mid_round_resumes_in_real_processes(stored):
    study, address = stored / "stopped", f"127.0.0.1:{free_port()}"
    fedwarden("renew", study)
    with Parties(stored) as parties:
        parties.start(COORDINATOR, "coordinator", study / COORDINATOR, "--listen", address)
        for name in "abcd":
            options = "--task", stored / "task.py", "--address", address
            parties.start(name, "client", study / name, *options)
        parties.wait()
    state = status(study / "c")
    assert (state["state"], state["model_round"], state["incidents"]) == ("finished", 5, [])
    records = Kit.open(study / "c", "client").chain().records()
    rounds = [record.entry for record in records if record.is_round]
    assert [entry.format for entry in rounds] == [1, 1, 2, 2, 2]
    assert {tuple(entry.round.cohort) for entry in rounds} == {tuple("abcd")}
    assert all(metrics.pooled(entry).values["accuracy"] > 0.99 for entry in rounds)
    assert state["weights"] == dict.fromkeys("abcd", 1500)
