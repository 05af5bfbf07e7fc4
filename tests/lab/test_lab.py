import json
import pickle

import numpy as np
import pytest
import torch
from distributed import LocalCluster
from PIL import Image

from fedwarden.common.config import documents
from fedwarden.common.config.settings import Training
from fedwarden.common.errors import SetupError
from fedwarden.lab import datasets, models
from fedwarden.lab.attacks.attacker import Attack, Attacker
from fedwarden.lab.attacks.triggers import Backdoor
from fedwarden.lab.experiments import incident_trial, sweep, tables
from fedwarden.lab.experiments.config import Experiment
from support.commands import ROOT

VIEWS = ["whole", "sample", "encrypted"]
SMALL = """
targets = [7]
[data]
samples = 2400
test_samples = 500
[federation]
clients = 3
cohort = 0
rounds = 6
[attacks.patch]
start = 6
poison = 0.2
epochs = 4
learning_rate = 0.005
[shadows.cleanse]
detector = "neural_cleanse"
steps = 5
"""


@pytest.mark.long
def test_a_sweep_resumes_and_gives_the_same_results_on_dask(tmp_path, monkeypatch):
    (tmp_path / "small.toml").write_bytes(SMALL.replace("\n", "\r\n").encode("utf-8-sig"))
    experiment = documents.read(tmp_path / "small.toml", Experiment)
    results = sweep.run(experiment, tmp_path / "out", tmp_path / "cache", jobs=1)
    defended, undefended = (result for result in results if result.spec.attack)
    assert undefended.success > 0.8
    assert defended.success < 0.1
    assert defended.audits[0].labels == [7]
    assert "| patch | default | 1/1 |" in (tmp_path / "out/results.md").read_text()
    assert len(json.loads((tmp_path / "out/results.json").read_text())["trials"]) == 4
    assert {path.name for path in tmp_path.glob("out/*.png")} == {
        "overview.png",
        "attack-patch.png",
    }

    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "n_workers": 1,
        "threads_per_worker": 1,
    }
    plain = experiment.model_copy(update={"profiles": ("off",)})
    with LocalCluster(**local) as cluster:
        _, remote = sweep.run(
            plain, tmp_path / "dask", tmp_path / "fresh", dask=cluster.scheduler_address
        )
    assert (remote.accuracy, remote.success) == (undefended.accuracy, undefended.success)

    monkeypatch.setattr(incident_trial, "run", lambda *_: pytest.fail("a trial ran again"))
    assert sweep.run(experiment, tmp_path / "out", tmp_path / "cache", jobs=1) == results


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/*.toml")), ids=lambda path: path.stem
)
def test_the_shipped_experiments_are_valid(path):
    assert sweep.specs(documents.read(path, Experiment))


def test_an_impossible_experiment_is_refused():
    with pytest.raises(SetupError, match="fewer than half"):
        documents.validate({"attacks": {"x": {"liars": 4}}}, Experiment, "file")
    with pytest.raises(SetupError, match="parts to distribute"):
        documents.validate({"attacks": {"x": {"distributed": True}}}, Experiment, "file")


def test_rates_carry_wilson_intervals():
    assert tables.rate([True] * 30) == "30/30 (88.6-100.0%)"


def test_the_papers_network_has_the_published_shape():
    with torch.device("meta"):
        mnist, cifar = (
            models.paper_network((1, 28, 28), 10, 1),
            models.paper_network((3, 32, 32), 10, 1),
        )
    assert (mnist[-1].in_features, cifar[-1].in_features) == (2048, 4096)
    assert sum(hasattr(layer, "weight") for layer in mnist) == 10


@pytest.mark.parametrize("dirichlet", [None, 0.1])
def test_a_split_gives_out_every_image_once(dirichlet):
    data = datasets.Examples(torch.arange(2000), torch.arange(2000) % 10)
    shares = datasets.split(data, 10, seed=0, dirichlet=dirichlet)
    assert sorted(torch.cat([share.values for share in shares]).tolist()) == list(range(2000))
    commonest = np.mean([share.labels.bincount().max() / len(share) for share in shares])
    assert (commonest > 0.35) == bool(dirichlet)


def test_an_image_folder_may_mix_sizes_and_modes(tmp_path):
    for part, label, mode in [
        ("train", "cat", "L"),
        ("train", "dog", "RGBA"),
        ("test", "dog", "RGB"),
    ]:
        (tmp_path / part / label).mkdir(parents=True)
        Image.new(mode, (20 + len(mode), 9)).save(tmp_path / part / label / "one.PNG")
        (tmp_path / part / label / "Thumbs.db").touch()
    train, test = datasets.load("folder", tmp_path, size=8)
    assert (train.values.shape, train.labels.tolist(), test.labels.tolist()) == (
        (2, 3, 8, 8),
        [0, 1],
        [1],
    )


@pytest.mark.parametrize(("name", "labels"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_loads_through_torchvision(tmp_path, monkeypatch, name, labels):
    from torchvision.datasets import cifar

    kind = getattr(cifar, name.upper())
    rows = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    (tmp_path / kind.base_folder).mkdir()
    for file in [kind.meta["filename"], *(file for file, _ in kind.train_list + kind.test_list)]:
        batch = {"data": rows, labels: [3, 7], kind.meta["key"]: []}
        (tmp_path / kind.base_folder / file).write_bytes(pickle.dumps(batch))
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)  # The real files are 170 MB.
    _, test = datasets.load(name, tmp_path)
    assert (test.values.flatten(1).numpy() == rows).all()
    assert test.labels.tolist() == [3, 7]


def attacked(**settings):
    """Each parameter's change under an unscaled attack, and under honest training."""
    data, changes = datasets.load("bundled")[0].subset(slice(128)), []
    whole_batch = Training(batch_size=128, epochs=3)
    for round_number in (1, 2):
        torch.manual_seed(0)
        model = models.paper_network((1, 28, 28), 10, 1 / 16)
        start = [parameter.detach().clone() for parameter in model.parameters()]
        attack = Attack(start=1, poison=0.5, epochs=8, **{"scale": 1, **settings})
        Attacker(attack, Backdoor("patch", 4, 10), data, whole_batch).train(model, round_number)
        changes.append(
            [now.detach() - then for now, then in zip(model.parameters(), start, strict=True)]
        )
    return changes


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_attacks_keep_to_their_limits():
    free = flat(attacked()[0]).norm()
    assert flat(attacked(scale=5)[0]).norm() == pytest.approx(5 * float(free), rel=1e-3)
    assert flat(attacked(constrain=2)[0]).norm() < free
    bounded, honest = attacked(norm_bound=0.5)
    assert flat(bounded).norm() == pytest.approx(0.5 * float(flat(honest).norm()), rel=1e-3)
    assert [bool(change.any()) for change in attacked(layers="frozen_head")[0]] == [True] * 18 + [
        False
    ] * 2
    assert [bool(change.any()) for change in attacked(layers="early")[0]] == [True] * 10 + [
        False
    ] * 10
    stealthy, honest = map(flat, attacked(neurotoxin=0.1))
    assert not stealthy[honest.abs().topk(len(honest) // 11).indices].any()


def test_a_screening_experiment_scores_every_view(tmp_path):
    tables = {
        "data": {"samples": 700, "test_samples": 200},
        "model": {"name": "resnet9", "width": 1 / 16},
        "federation": {"clients": 7, "cohort": 0, "rounds": 2},
        "attacks": {"scaled": {"start": 1, "rounds": 2, "poison": 0.5, "scale": 20}},
        "arms": {
            "undefended": {"attacks": ["scaled"]},
            "honest": {"view": "honest", "attacks": ["none"]},
            **{v: {"rule": "scope", "view": v, "attacks": ["scaled"]} for v in VIEWS},
        },
    }
    results = sweep.run(Experiment(**tables), tmp_path, tmp_path / "cache", jobs=1)
    kept = {result.spec.arm: result.attackers_kept for result in results}
    assert kept == {"undefended": 1, "honest": None, **dict.fromkeys(VIEWS, 0)}
    assert "| scaled | encrypted |" in (tmp_path / "results.md").read_text()


def test_triggers_change_what_they_should_and_no_more():
    images = datasets.load("bundled")[1].subset(slice(40))

    def changed(trigger, **options):
        stamped = Backdoor(trigger, 2, 10, **options).apply(images)
        return (stamped.values != images.values)[:, 0], stamped.labels.tolist()

    frame, _ = changed("frame")
    assert (round(float(frame.any(0).float().mean()), 2), frame[:, 3:-3, 3:-3].any()) == (
        0.38,
        False,
    )
    corners, labels = changed("patch", corners=4)
    assert labels[:5] == [2, 3, 4, 5, 2]
    assert [int(corners[n::4].any(0).sum()) for n in range(4)] == [16] * 4
    assert int(corners.any(0).sum()) == 64
    victims = Backdoor("patch", 2, 10, one_source=True).victims(images)
    assert images.labels[victims].unique().tolist() == [3]
    seen, unseen = (Backdoor("edge", 1, 10).apply(images, unseen=u).values for u in (False, True))
    assert not (seen[:, None] == unseen).flatten(2).all(2).any()
    rows = datasets.load("tumours")[1]
    assert (Backdoor("columns", 0, 2).apply(rows).values != rows.values).any(0).sum() == 2


def test_independent_trials_share_no_seed():
    experiment = Experiment(seeds=(1, 2), independent=True, attacks={"x": {}, "y": {}})
    attacked = [s for s in sweep.specs(experiment) if s.attack and s.profile == "default"]
    assert len({spec.seed for spec in attacked}) == len(attacked) == 4
