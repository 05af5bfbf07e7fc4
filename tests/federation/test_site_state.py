"""What stays at a site: its local tensors, and the frozen ones."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.protocol.store import ClientStore, local_name
from fedwarden.client.tools.export import export
from fedwarden.client.training import frozen
from fedwarden.common.errors import SetupError, StorageError
from fedwarden.common.membership import founding
from fedwarden.common.membership.kit import Kit
from fedwarden.lab.local.federation import Federation
from fedwarden.lab.repeatable import RepeatableLearner
from support.torch_runs import DEVICE, released, run_task, save, torch_learners

DATA = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)
SECRET = 12345.678


def personal(name):
    """Its local tensor counts the rounds that it has lived through. Round 3 is ruined."""
    model = nn.Linear(4, 3)
    model.register_buffer("own", torch.full((ord(name) - 95,), SECRET))
    model.register_forward_hook(lambda module, _, logits: logits / (module.bias[0] < 5))

    def train(model, number):
        model.own[0] += 1
        model.bias.data += 9 if number == 3 else 0.01

    return Task(model, DATA, train=train, local=["own"])


def test_local_tensors_never_leave_and_follow_the_model_through_restarts_and_rollbacks(
    kits, tmp_path
):
    sent = []

    class Listening(Federation):
        def send_up(self, name, message):
            sent.append(message.SerializeToString())
            super().send_up(name, message)

    made = kits("abc", run={"rounds": 5})
    federation = Listening(made, torch_learners(made, personal))
    for number in (2, 4, 5):
        federation.run_to_round(number)
        federation.learners["b"] = RepeatableLearner(personal, made["b"], DEVICE)
        federation.start("b")
    federation.run()
    assert list(federation.history.lineage.cohorts) == [1, 2, 4, 5]
    for name, number, lived in ("b", None, 4), ("c", None, 4), ("b", 2, 2):
        export(save(federation, name), tmp_path / "out", number)
        own = safetensors.torch.load_file(tmp_path / "out")["own"]
        assert (len(own), round(own[0].item() - SECRET)) == (ord(name) - 95, lived)
    shared = [blob for key, blob in federation.stores["b"].blobs.items() if key.startswith("model")]
    assert not any(torch.tensor(SECRET).numpy().tobytes() in data for data in sent + shared)


def test_a_site_that_misses_the_round_after_a_rollback_does_not_get_the_lost_tensors_back(kits):
    made = kits("abc", run={"rounds": 4})
    federation = Federation(made, torch_learners(made, personal))
    federation.run()
    blobs = {**federation.stores["a"].blobs, local_name(3): b"rolled back"}
    del blobs[local_name(4)]
    model = ClientStore(blobs, federation.history).model(federation.history.model.digest)
    assert model.local == blobs[local_name(2)]


def test_a_site_that_keeps_a_tensor_local_never_sends_it_because_the_others_do(kits):
    with pytest.raises(SetupError, match=r"has bias \(local\) where the others have bias \[3\]"):
        run_task(kits("abc"), lambda n: Task(nn.Linear(4, 3), DATA, local=["bias"] * (n == "c")))


def on_a_base(name="a", width=300):
    base = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 5))
    return Task(nn.Sequential(base.requires_grad_(False), nn.Linear(5, 3)), DATA)


def test_frozen_tensors_do_not_travel_or_count_and_come_back_bit_for_bit(
    kits, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedwarden.client.training.layers.MAX_VALUES", 100)
    federation = run_task(kits("abc"), on_a_base)
    kit, model = save(federation, "b"), federation.learners["a"].task.model
    assert federation.history.start.values == 18
    assert sum(map(len, federation.stores["b"].blobs.values())) < 20_000
    export(kit, tmp_path / "whole")
    export(kit, tmp_path / "head", trained_only=True)
    whole, head = (safetensors.torch.load_file(tmp_path / name) for name in ("whole", "head"))
    assert torch.equal(whole["0.1.weight"], model[0][1].weight.cpu())
    assert (set(whole), set(head)) == (set(model.state_dict()), {"1.weight", "1.bias"})
    stored = frozen.path(kit.state, federation.model("b").frozen)
    stored.write_bytes(stored.read_bytes()[:-1] + b"?")
    with pytest.raises(StorageError, match=r"frozen tensors .* are damaged"):
        export(kit, tmp_path / "whole")


def test_a_frozen_layer_that_each_site_drew_for_itself_ends_up_the_same_after_a_restart(kits):
    def make_task(name):
        torch.rand(ord(name))
        return on_a_base(width=5)

    made = kits("abc")
    federation = Federation(made, torch_learners(made, make_task))
    federation.run_to_round(2)
    federation.learners["b"] = RepeatableLearner(make_task, made["b"], DEVICE)
    federation.start("b")
    federation.run()
    a, b, c = (learner.task.model[0][0].weight for learner in federation.learners.values())
    assert (federation.history.round, torch.equal(a, b), torch.equal(a, c)) == (3, True, True)


def test_a_site_with_another_base_is_told_so(kits):
    def make_task(name):
        task = on_a_base(width=5)
        task.model[0][1].bias[0] += name == "c"
        return task

    with pytest.raises(SetupError, match="frozen tensors differ from the federation's"):
        run_task(kits("abc"), make_task)


@pytest.mark.parametrize("change", [lambda p: p[7].add_(1), lambda p: p.data.mul_(0.99)])
def test_a_loop_that_changes_a_frozen_tensor_is_stopped_and_not_silently_ignored(kits, change):
    def train(model, number):
        model.load_state_dict(model.state_dict())  # That alone changes nothing.
        if number == 2:
            change(model[0][1].weight)

    made = kits("abc")
    federation = Federation(
        made, torch_learners(made, lambda _: Task(on_a_base().model, DATA, train=train))
    )
    with pytest.raises(SetupError, match=r"changed 0\.1\.weight, which is frozen"):
        federation.run()
    assert federation.history.round == 1


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_starting_weights_load_with_one_name_for_tied_tensors_and_any_wrapper(tmp_path, prefix):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    start = build().state_dict()
    saved = {prefix + name: value for name, value in start.items() if name != "1.weight"}
    founding.found(tmp_path, "abc", {"run": {"rounds": 1}}, weights=safetensors.torch.save(saved))
    made = {name: Kit.open(tmp_path / name, "client") for name in "abc"}

    def make_task(_):
        return Task(
            nn.DataParallel(build()), DATA, train=lambda m, _: m.module[0].bias.data.add_(1)
        )

    assert torch.equal(released(run_task(made, make_task), build())[1].weight, start["0.weight"])


class Remembering(nn.Linear):
    """Its extra state counts the rounds, and changes even when it is only evaluated."""

    def __init__(self):
        super().__init__(4, 3)
        self.memory = {"rounds": [], "calls": torch.tensor(0), "note": "kept at the site"}

    def forward(self, x):
        self.memory["calls"] += 1
        return super().forward(x) / (self.bias[0] < 5)

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


def remembering(name):
    def train(model, number):
        model.memory["rounds"].append(f"{name}{number}")
        model.bias.data += 9 if number == 3 else 0.01

    return Task(Remembering(), DATA, train=train)


def test_extra_state_that_is_no_tensor_is_local_and_a_pt_export_loads_strictly(
    kits, tmp_path, caplog
):
    made = kits("abc", run={"rounds": 4})
    federation = Federation(made, torch_learners(made, remembering))
    federation.run_to_round(2)
    federation.learners["b"] = RepeatableLearner(remembering, made["b"], DEVICE)
    federation.start("b")
    federation.run()
    export(kit := save(federation, "b"), tmp_path / "out.pt")
    (model := Remembering()).load_state_dict(torch.load(tmp_path / "out.pt"))
    assert model.memory == {"rounds": ["b1", "b2", "b4"], "calls": 0, "note": "kept at the site"}
    shared = [blob for key, blob in federation.stores["b"].blobs.items() if key.startswith("model")]
    assert shared
    assert not any(b"kept at the site" in blob for blob in shared)
    export(kit, tmp_path / "out")
    assert safetensors.torch.load_file(tmp_path / "out").keys() == {"weight", "bias"}
    assert "cannot hold _extra_state; export to *.pt" in caplog.text


@pytest.mark.parametrize("spoilt_in", [0, 2], ids=["from the start", "in a later round"])
def test_extra_state_that_cannot_be_stored_is_reported_once(kits, caplog, spoilt_in):
    def make_task(name):
        def train(model, number):
            model.bias.data += 0.01
            if (name, number) == ("a", spoilt_in):
                model.memory["note"] = Remembering

        train(model := Remembering(), 0)
        return Task(model, DATA, train=train)

    made = kits("abc", run={"rounds": 4})
    learners = {n: RepeatableLearner(make_task, made[n], DEVICE, rehearse=True) for n in made}
    (federation := Federation(made, learners)).run()
    assert federation.history.model.round == 4
    told = " ".join([*learners["a"].notes, caplog.text])
    assert told.count("_extra_state holds an object that only a pickle could store") == 1
