"""Whole runs, with every party in its own process."""

import shutil
import signal
import stat

import torch
from safetensors.torch import load_file

from support import odd_task
from support.commands import ROOT, Parties, fedwarden, init, status

ODD = f"{odd_task.__file__}:make_task"
DIGITS = f"{ROOT / 'examples/digits.py'}:make_task"


def test_the_export_is_weighted_fedavg_despite_a_nan_and_a_different_model(tmp_path):
    lenient = "--set=run.absences=skip", "--set=run.claim_ratio=0"
    folder = init(
        tmp_path / "study", "--rounds", 2, "--defence", "off", *lenient, clients="a,b,c,d,e"
    )
    with Parties(tmp_path) as parties:
        parties.start_all(folder, ODD, "abcde", NAN_AT="d2", DIFFERENT="e")
        parties.wait(e=2)
    assert "NaN in twin.bias" in parties.log("d")
    assert "last.bias [4] float32 (layer 2) where the others have last.bias [3]" in parties.log("e")

    for name in "ad":
        fedwarden("export", folder / name, tmp_path / f"{name}.safetensors")
    exported, other = (load_file(tmp_path / f"{name}.safetensors") for name in "ad")
    torch.manual_seed(0)
    start = odd_task.Odd().state_dict()
    odd_task.Odd().load_state_dict(exported)
    exact = {}
    for round_number, cohort in ((1, "abcd"), (2, "abc")):
        for name in cohort:
            weight = odd_task.SAMPLES[name] / sum(odd_task.SAMPLES[n] for n in cohort)
            for key, change in odd_task.changes(name, round_number).items():
                exact[key] = exact.get(key, 0) + weight * change.to(torch.complex128)
    exact["other_twin.weight"] = exact["twin.weight"]
    start["norm.num_batches_tracked"] += 10
    for key, tensor in exported.items():
        assert (tensor.dtype, tensor.shape) == (start[key].dtype, start[key].shape)
        assert torch.equal(tensor, other[key])
        if key in exact:
            error = tensor.to(torch.complex128) - start[key] - exact[key]
            assert error.norm() <= 0.01 * exact[key].norm(), key
        else:
            assert torch.equal(tensor, start[key]), key
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


def test_killed_and_stopped_parties_resume_to_the_model_of_an_undisturbed_run(tmp_path):
    calm = init(tmp_path / "calm", "--rounds", 30)
    stormy = shutil.copytree(calm, tmp_path / "stormy")
    with Parties(calm) as parties:
        parties.start_all(calm, DIGITS)
        parties.wait()
    with Parties(stormy) as parties:
        parties.start_all(stormy, DIGITS)
        for after, name, how, code in (
            ("round 2/", "coordinator", signal.SIGKILL, -signal.SIGKILL),
            ("round 9/", "b", signal.SIGKILL, -signal.SIGKILL),
            ("round 14/", "coordinator", signal.SIGTERM, 130),
            ("round 19/", "c", signal.SIGINT, 130),
        ):
            parties.wait_for("a", after)
            parties.processes[name].send_signal(how)
            assert parties.processes[name].wait(30) == code, parties.log(name)
            parties.start_party(stormy, name, DIGITS)
        parties.wait()
    undisturbed, resumed = status(calm / "a"), status(stormy / "b")
    assert (resumed["state"], resumed["round"], resumed["incidents"]) == ("finished", 30, [])
    assert resumed["model"] == undisturbed["model"] == status(stormy / "coordinator")["model"]
    assert "verified" in fedwarden("verify", stormy / "coordinator")
    assert "run finished" in fedwarden("coordinator", stormy / "coordinator")
    assert "run finished" in fedwarden("client", stormy / "a", "--task", DIGITS)


def test_an_own_loop_with_loader_workers_and_its_own_seeds(tmp_path):
    folder = init(tmp_path / "study", "--rounds", 5)
    with Parties(tmp_path) as parties:
        parties.start_all(folder, f"{ROOT / 'tests/support/worker_task.py'}:make_task")
        parties.wait()
    fedwarden("export", folder / "a", tmp_path / "model.safetensors")
    weight = load_file(tmp_path / "model.safetensors")["weight"]
    assert (weight[1] - weight[0]).argmax() == 0
