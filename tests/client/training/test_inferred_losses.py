"""The default loop infers the loss that a task's author would have written."""

import copy
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as f
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from fedwarden.client import Task
from fedwarden.client.training.loop import fit
from fedwarden.client.training.preparation import prepare
from fedwarden.client.training.sources import Source
from fedwarden.common.config.settings import Training
from fedwarden.common.errors import SetupError

CPU, ROWS = torch.device("cpu"), 24
torch.manual_seed(0)
X, IMAGES, TOKENS = torch.randn(ROWS, 4), torch.randn(ROWS, 2, 5, 6), torch.randint(9, (ROWS, 6))
LABELS, YES, AMOUNTS = torch.arange(ROWS) % 3, torch.arange(ROWS) % 2, torch.randn(ROWS)
SEVERAL, PIXELS = (torch.rand(ROWS, 3) < 0.5).float(), torch.randint(3, (ROWS, 5, 6))
VOID = PIXELS.masked_fill(IMAGES[:, 0] > 1, 255)
Aux = namedtuple("Aux", "logits aux features")
bce = f.binary_cross_entropy_with_logits


class Net(nn.Module):
    def __init__(self, body, ending=lambda z: z):
        super().__init__()
        self.body, self.ending = body, ending

    def forward(self, inputs):
        return self.ending(self.body(inputs))


class Two(Net):
    def forward(self, scan, labs):
        return self.body(torch.cat([scan, labs], 1))


class Whole(Net):
    def forward(self, inputs):
        return self.body(torch.cat([inputs["scan"], inputs["labs"]], 1))


class Optional(Net):
    def forward(self, x, labs=None):
        return self.body(torch.cat([x, torch.zeros_like(x) if labs is None else labs], 1))


class OwnLoss(Net):
    def forward(self, features, labels=None):
        logits = self.body(features)
        return {"logits": logits} | (
            {} if labels is None else {"loss": 3 * f.cross_entropy(logits, labels)}
        )


def rows(*columns):
    return list(zip(*columns, strict=True))


def dicts(**columns):
    return [dict(zip(columns, row, strict=True)) for row in rows(*columns.values())]


def linear(outputs):
    return nn.Linear(4, outputs)


def labelled(body):
    return f.cross_entropy(body(X), LABELS)


def binary(body):
    return bce(body(X)[:, 0], YES.float())


HALVES = {"scan": X[:, :2], "labs": X[:, 2:]}
CASES = {
    "logits": (Net(linear(3)), rows(X, LABELS), labelled),
    "numpy": (Net(linear(3)), rows(X.double().numpy(), LABELS.tolist()), labelled),
    "one-hot": (Net(linear(3)), rows(X, f.one_hot(LABELS)), labelled),
    "with an index": (Net(linear(3)), rows(X, LABELS, range(ROWS)), labelled),
    "one logit": (Net(linear(1)), rows(X, YES.float()[:, None]), binary),
    "a flat logit": (Net(linear(1), lambda z: z[:, 0]), rows(X, YES.bool()), binary),
    "a probability": (Net(linear(1), lambda z: z.sigmoid().squeeze(1)), rows(X, YES), binary),
    "joined probabilities": (
        Net(linear(3), lambda z: torch.stack([part.sigmoid() for part in z.T]).T.clamp(0, 1)),
        rows(X, SEVERAL),
        lambda body: bce(body(X), SEVERAL),
    ),
    "one column of a softmax": (
        Net(linear(2), lambda z: z.softmax(1)[:, 1]),
        rows(X, YES),
        lambda body: f.cross_entropy(body(X), YES),
    ),
    "a gated logit": (
        Net(linear(2), lambda z: z[:, 0].sigmoid() * z[:, 1].abs() / 99),
        rows(X, YES),
        lambda body: bce(body(X)[:, 0].sigmoid() * body(X)[:, 1].abs() / 99, YES.float()),
    ),
    "a mask with a void": (
        Net(nn.Conv2d(2, 1, 1)),
        rows(IMAGES, VOID.masked_fill(VOID == 2, 0).byte()),
        lambda body: bce(body(IMAGES)[:, 0][VOID < 255], (VOID == 1)[VOID < 255].float()),
    ),
    "an optional input": (
        Optional(linear(3)),
        dicts(image=X[:, :2], labs=X[:, 2:], label=LABELS),
        labelled,
    ),
    "multi-label": (Net(linear(3)), rows(X, SEVERAL), lambda body: bce(body(X), SEVERAL)),
    "regression": (
        Net(linear(1)),
        rows(X, AMOUNTS.tolist()),
        lambda body: f.mse_loss(body(X)[:, 0], AMOUNTS),
    ),
    "pixels": (
        Net(nn.Conv2d(2, 3, 1), lambda z: {"out": z, "size": z.sum()}),
        dicts(image=IMAGES, label=VOID[:, None].float(), name="x" * ROWS),
        lambda body: f.cross_entropy(body(IMAGES), VOID, ignore_index=255),
    ),
    "a mask": (
        Net(nn.Conv2d(2, 1, 1)),
        dicts(img=IMAGES, mask=PIXELS == 1),
        lambda body: bce(body(IMAGES)[:, 0], (PIXELS == 1).float()),
    ),
    "tokens": (
        Net(nn.Embedding(9, 3), lambda z: z.softmax(-1)),
        rows(TOKENS, TOKENS % 3),
        lambda body: f.cross_entropy(body(TOKENS).transpose(1, 2), TOKENS % 3),
    ),
    "auxiliary": (
        Net(linear(3), lambda z: Aux(z, 2 * z, z[:, :2])),
        rows(X, LABELS),
        lambda body: labelled(body) + 0.3 * f.cross_entropy(2 * body(X), LABELS),
    ),
    "two inputs": (Two(linear(3)), rows(*HALVES.values(), LABELS), labelled),
    "named inputs": (Two(linear(3)), dicts(**HALVES, id=range(ROWS), target=LABELS), labelled),
    "a dict of inputs": (Whole(linear(3)), rows(dicts(**HALVES), LABELS), labelled),
    "its own loss": (
        OwnLoss(linear(3)),
        dicts(features=X.tolist(), label=LABELS),
        lambda b: 3 * labelled(b),
    ),
    "unequal lengths": (
        Net(linear(3), lambda z: z.mean(1)),
        [(x.repeat(1 + n % 4, 1), y) for n, (x, y) in enumerate(rows(X, LABELS))],
        labelled,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_one_step_and_the_reported_loss_are_those_of_the_loss_written_by_hand(case):
    model, data, by_hand = CASES[case]
    body, prepared = copy.deepcopy(model.body), prepare(Task(model, data), CPU)
    quality, loss = prepared.evaluator.reported(prepared.adapter.snapshot()), by_hand(body)
    if case != "auxiliary":
        assert quality.loss / quality.examples == pytest.approx(loss.item(), rel=1e-4)
    fit(model, prepared.data, Training(learning_rate=1), prepared.loss)
    loss.backward()
    torch.testing.assert_close(model.body.weight, body.weight - body.weight.grad)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (linear(2), rows(X, AMOUNTS), r"the model returns float32\[2, 2\].*give the Task a loss"),
        (linear(4), list(X), "give the Task a loss"),
        (linear(1), rows(X, AMOUNTS, AMOUNTS), "give the Task a loss"),
        (linear(2), rows(X, LABELS), "has the label 2, but the model has 0 to 1"),
        (linear(1), rows(X, YES + 1), "are 1 and 2; make them 0 and 1"),
        (linear(1), rows(X, YES + 1.0), "are 1 and 2; make them 0 and 1"),
        (linear(1), rows(X, 2 * YES - 1), "are -1 and 1; make them 0 and 1"),
        (linear(1), rows(X, LABELS - 1.0), "are -1, 0 and 1; make them 0 and 1"),
        (nn.Conv2d(2, 1, 1), rows(IMAGES, 255.0 * (PIXELS == 1)), "divide them by 255"),
        (nn.Linear(5, 3), rows(X, LABELS), r"on a batch of the form \(float32\[2, 4\], int64"),
    ],
)
def test_where_it_cannot_tell_it_asks(model, data, message):
    with pytest.raises(SetupError, match=message):
        _ = prepare(Task(model, data), CPU).loss


def sizes(source, **settings):
    return [step[0].size for step in source.for_training(Training(**settings))]


def test_a_data_loader_keeps_its_batches_and_counts_only_what_it_reads():
    part = SubsetRandomSampler(range(10))
    source = Source(DataLoader(TensorDataset(X, torch.arange(ROWS)), 4, sampler=part))
    assert (source.size, sizes(source), sizes(source, steps=4)) == (10, [4, 4, 2], [4, 4, 2, 4])
    assert sorted(next(source.shuffled(99))[0].batch[1].tolist()) == list(range(10))


def test_a_stream_and_a_billion_examples_are_read_only_as_far_as_needed():
    class Billion:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return X[0], index % 3

    class Stream(Billion, IterableDataset):
        def __iter__(self):
            return map(self.__getitem__, range(len(self)))

    for data in (Billion(), Stream()):
        assert sizes(prepare(Task(linear(3), data), CPU).data, steps=3) == [32] * 3


@pytest.mark.parametrize("optimizer", ["Adam", "AdamW"])
def test_the_charter_chooses_the_optimiser(optimizer):
    model = linear(3)
    expected = copy.deepcopy(model)
    fit(model, rows(X, LABELS), Training(optimizer=optimizer.lower(), steps=3, weight_decay=0.5))
    optimiser = getattr(torch.optim, optimizer)(expected.parameters(), weight_decay=0.5)
    for _ in range(3):
        optimiser.zero_grad()
        labelled(expected).backward()
        optimiser.step()
    torch.testing.assert_close(model.weight, expected.weight, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 2, 3, 3, 3]), ("linear", [1, 2, 3, 2, 1]), ("cosine", [1, 2, 3, 2.25, 0.75])],
)
def test_a_schedule_warms_up_and_decays_over_the_rounds(schedule, rates):
    settings = Training(learning_rate=3, warmup=2, schedule=schedule)
    assert [settings.in_round(n, 5).learning_rate for n in range(1, 6)] == pytest.approx(rates)
