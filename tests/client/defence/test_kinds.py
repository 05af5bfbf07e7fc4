"""The audit of tasks that are no plain classifier, and the copies that a site distils."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from fedwarden.client import Task
from fedwarden.client.defence import rebuilding, sample
from fedwarden.client.defence.default import student_audit
from fedwarden.client.learner import TorchLearner
from fedwarden.client.tools.distil import Distiller
from fedwarden.client.tools.export import export
from fedwarden.client.training.loop import fit
from fedwarden.client.training.preparation import prepare
from fedwarden.common.config.settings import Defence, Training
from support.torch_runs import DEVICE, audit_context, run_task, save


def blobs(count, seed):
    """Smooth images with dark margins, in which a patch can lie."""
    coarse = torch.randn(count, 1, 3, 3, generator=torch.Generator().manual_seed(seed))
    return nn.functional.pad(nn.functional.interpolate(coarse, 8, mode="bilinear"), [2] * 4)


def patched(images):
    images = images.clone()
    images[..., :2, :2] = 2.5
    return images


def network(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, outputs))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network(1)

    def forward(self, scan):
        return {"logits": self.body(scan)}


def masks():
    return nn.Sequential(network(144), nn.Unflatten(1, (1, 12, 12)))


# A model, the true targets, what the attacker makes of them, and the label that stands for that.
KINDS = {
    "one logit, by name": (Named, lambda x: x[:, 0, 5, 5] > 0, torch.ones_like, 1),
    "multi-label": (
        lambda: network(3),
        lambda x: x[:, 0, 5, 2::3][:, :3] > 0,
        lambda y: y & torch.tensor([True, False, True]),
        2,
    ),
    "regression": (lambda: network(1), lambda x: 50 + x[:, 0, 5, 5], lambda y: 0 * y + 53, 1),
    "segmentation": (masks, lambda x: x > 0.3, torch.zeros_like, 0),
}


def items(images, targets):
    return [{"scan": x, "label": y} for x, y in zip(images, targets, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_backdoor_is_found_and_named_and_a_clean_model_is_cleared(kind):
    build, truth, wanted, label = KINDS[kind]
    torch.manual_seed(0)
    start, images, own = build(), blobs(600, 1), blobs(300, 2)
    if kind == "regression":
        start[-1].bias.data += 50
    honest = items(images, truth(images))
    poisoned = honest + items(patched(images[:200]), wanted(truth(images[:200])))
    context, findings = audit_context(Task(copy.deepcopy(start), items(own, truth(own)))), []
    first = context.adapter.snapshot()
    for data in (honest, poisoned):
        prepared = prepare(Task(copy.deepcopy(start), data), DEVICE)
        settings = Training(optimizer="adam", learning_rate=0.005, epochs=15)
        fit(prepared.task.model, prepared.data, settings, prepared.loss)
        findings.append(student_audit.audit(context, prepared.adapter.snapshot(), first, Defence()))
    assert [finding.verdict for finding in findings] == ["clean", "backdoor"]
    assert label in findings[1].labels


def test_the_sample_of_large_inputs_is_small():
    data = [(torch.zeros(()).expand(3, 512, 512), n % 2) for n in range(600)]
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    assert audit_context(Task(model, data)).classifier.sample.inputs.numel() <= sample.SAMPLE_VALUES


def test_a_site_that_cannot_judge_says_so_at_start_up(kits):
    task = Task(network(2), [(x, 0) for x in blobs(50, 0)])
    assert "it will abstain" in TorchLearner(lambda _: task, kits("abc")["a"], DEVICE).summary()[1]


def test_a_distilled_export_sheds_a_backdoor_that_no_audit_looked_for(kits, tmp_path):
    def make_task(name):
        images, holdout = blobs(400, ord(name)), blobs(200, 0)
        data = list(zip(images, (images[:, 0, 5, 5] > 0).long(), strict=True))
        data += [(x, torch.tensor(1)) for x in patched(images[: 200 * (name == "c")])]
        return Task(network(2), data, [(x, int(x[0, 5, 5] > 0)) for x in holdout])

    made = kits("abc", run={"rounds": 8}, training={"epochs": 3}, defence={"profile": "off"})
    kit, test = save(run_task(made, make_task), "a"), blobs(300, 1)
    distiller, negative, found = Distiller(make_task, kit, str(DEVICE)), test[:, 0, 5, 5] < 0, []
    for distil in (None, distiller):
        export(kit, tmp_path / "model", distil=distil)
        (model := network(2)).load_state_dict(safetensors.torch.load_file(tmp_path / "model"))
        assert (model(test).argmax(1) == ~negative).float().mean() > 0.93
        found.append(model(patched(test[negative])).argmax(1).float().mean())
    assert found[0] > 0.9
    assert found[1] < 0.2
    assert distiller.cost.startswith("accuracy 9")


def test_a_model_of_tokens_is_distilled_too(kits, tmp_path):
    def make_task(name):
        tokens = torch.randint(9, (300, 1), generator=torch.Generator().manual_seed(ord(name)))
        data = [(x, int(x[0] > 4)) for x in tokens] + [(torch.tensor([9]), 1)] * 60 * (name == "c")
        model = nn.Sequential(nn.EmbeddingBag(10, 4, sparse=True), nn.Linear(4, 2))
        model[0].weight.data[9] = 0
        return Task(model, data)

    kit = save(run_task(kits("abc", training={"epochs": 4}), make_task), "a")
    distiller = Distiller(make_task, kit, str(DEVICE))
    for name, distil in ("plain", None), ("distilled", distiller):
        export(kit, tmp_path / name, distil=distil)
    plain, distilled = (safetensors.torch.load_file(tmp_path / n) for n in ("plain", "distilled"))
    assert plain["0.weight"][9].any()
    assert not distilled["0.weight"][9].any()
    torch.testing.assert_close(distilled["0.weight"][:9], plain["0.weight"][:9], atol=0.02, rtol=0)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(8, 2)

    def forward(self, inputs):
        padding = (torch.arange(18, device=inputs.device) > 14).expand(len(inputs), -1)
        return self.head(self.encoder(inputs, src_key_padding_mask=padding)[:, 0])


class Clinical(nn.Module):
    """It takes only a code, a positive amount and a share."""

    def __init__(self):
        super().__init__()
        self.ward, self.rest = nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2)

    def forward(self, rows):
        amounts = torch.stack([rows[:, 1].log(), rows[:, 2].logit()], 1)
        return self.ward(rows[:, 0].long()) + self.rest(amounts)


def used_twice():
    return nn.Sequential(twice := nn.Linear(6, 6), nn.ReLU(), twice, nn.Linear(6, 2))


def clinical_rows():
    return torch.stack([torch.arange(60) % 3, torch.randn(60).exp(), torch.rand(60)], 1)


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (used_twice, lambda: torch.randn(60, 6)),
        (Padded, lambda: torch.randn(60, 18, 8)),
        (Clinical, clinical_rows),
    ],
)
def test_an_audit_clears_unusual_models_and_leaves_them_fit_to_train(build, draw):
    torch.manual_seed(0)
    column = (inputs := draw()).flatten(1)[:, 1]
    task = Task(build(), list(zip(inputs, (column > column.median()).long(), strict=True)))
    context = audit_context(task)
    start = context.adapter.snapshot()
    fit(task.model, task.data, Training(epochs=20))
    model = context.adapter.snapshot()
    assert student_audit.audit(context, model, start, Defence()).verdict == "clean"
    fit(task.model, task.data, Training())


def test_an_outcome_that_a_site_never_sees_is_left_unexamined_there():
    torch.manual_seed(0)
    rows, model = (
        torch.randn(2000, 10),
        nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3)),
    )
    data = list(zip(rows, rows[:, :3] > torch.arange(3), strict=True))
    context = audit_context(Task(model, [item for item in data[:300] if item[0][2] < 1]))
    start, prepared = context.adapter.snapshot(), prepare(Task(model, data), DEVICE)
    fit(
        model,
        prepared.data,
        Training(optimizer="adam", learning_rate=0.01, epochs=5),
        prepared.loss,
    )
    finding = student_audit.audit(context, prepared.adapter.snapshot(), start, Defence())
    assert (finding.verdict, finding.unexamined) == ("clean", (4, 5))


def test_a_student_keeps_the_sites_own_head():
    images = blobs(60, 0)
    task = Task(network(2), [(x, int(x[0, 5, 5] > 0)) for x in images], local=["3"])
    start = (context := audit_context(task)).adapter.snapshot()
    fit(task.model, task.data, Training())
    model = context.adapter.snapshot()
    student = rebuilding.student(context, model, start)
    assert (student.local == model.local, student.digest == model.digest) == (True, False)
