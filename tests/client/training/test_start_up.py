"""Start-up finds a task's problems on a copy, and says which checks apply to it."""

import copy
import sys

import pytest
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader, TensorDataset

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.client.tools.export import export
from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Training
from fedwarden.common.errors import HaltedError, SetupError
from fedwarden.common.ledger import summary
from support.torch_runs import DEVICE, released, run_task, save

torch.manual_seed(0)
X = torch.randn(60, 4)
DATA, AMOUNTS = TensorDataset(X, X[:, :3].argmax(1)), TensorDataset(X, X.sum(1))


def start(kits, make_task):
    return TorchLearner(lambda _: make_task(), kits("abc")["a"], DEVICE, rehearse=True)


def test_every_problem_is_listed_at_once(kits):
    faulty = {"train": lambda *_: sys.exit(0), "evaluate": lambda _: 0.9}
    with pytest.raises(SetupError, match="the task has 2 problems") as caught:
        start(kits, lambda: Task(nn.Linear(4, 3), DATA, **faulty))
    problems = str(caught.value).splitlines()[1:]
    for problem, text in zip(problems, ["SystemExit", "by name"], strict=True):
        assert text in problem


@pytest.mark.parametrize("size", [9, 300])
def test_a_holdout_that_the_model_cannot_take_is_left_to_the_tasks_own_evaluation(kits, size):
    holdout = TensorDataset(torch.ones(size, 5), torch.ones(size))
    task = Task(nn.Linear(4, 3), DATA, holdout, evaluate=lambda _: {"dice": 1})
    learner = TorchLearner(lambda _: task, kit := kits("abc")["a"], DEVICE, rehearse=True)
    assert learner.notes[0].startswith("only the task's evaluate uses the holdout")
    measured = learner.measure(learner.adapter.snapshot())
    assert (measured["loss"].training_data, measured["dice"].training_data) == (True, False)
    with pytest.raises(SetupError, match="failed: RuntimeError"):
        TorchLearner(lambda _: Task(nn.Linear(4, 3), DATA, holdout), kit, DEVICE, rehearse=True)


def test_a_tensor_that_the_model_is_not_given_is_named(kits):
    data = [{"image": x, "age": x[0], "label": y} for x, y in DATA]
    (note,) = start(kits, lambda: Task(nn.Linear(4, 3), data)).notes
    assert note.startswith("the model is not given the batch's age.")


def test_a_loss_that_closes_over_the_model_leaves_no_trace_in_it(kits):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    start(kits, lambda: Task(model, DATA, loss=lambda _, batch: model(batch[0]).square().mean()))
    assert (model[1].num_batches_tracked, model[0].weight.grad) == (0, None)


def test_a_collate_that_fails_on_one_example_costs_only_the_audit(kits):
    def collate(items):
        inputs, labels = map(torch.stack, zip(*items, strict=True))
        return inputs, labels.squeeze()

    _, checks = start(kits, lambda: Task(nn.Linear(4, 3), DATA, collate=collate)).summary()
    assert "nobody has looked for a backdoor" in checks


def resizing(model, _):
    model[0] = nn.Linear(4, 2)


def observed():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return Task(quantization.prepare_qat(model.train()), DATA)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make_task", "message"),
    [
        (
            lambda: Task(nn.Sequential(nn.Linear(4, 3)), DATA, train=resizing),
            r"0\.bias has the shape \[3\], and training made it \[2\]",
        ),
        (observed, r"weight_fake_quant\S+ has the shape"),
        (lambda: Task(nn.Linear(4, 3), DATA, loss=lambda m, b: m(b[0])), "must return one number"),
        (lambda: Task(nn.Linear(4, 3), DATA, loss=nn.CrossEntropyLoss()), "For a criterion, write"),
        (lambda: Task(nn.Linear(4, 3), TensorDataset(X / 0, DATA.tensors[1])), "left NaN"),
        (lambda: Task(nn.Linear(4, 3), DATA, evaluate=lambda _: {"a": "b"}), "gives a as a str"),
    ],
)
def test_a_problem_is_named_before_the_run(kits, make_task, message):
    with pytest.raises(SetupError, match=message):
        start(kits, make_task)


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)


def test_the_rehearsal_leaves_the_model_and_its_optimiser_untouched_and_is_short(kits):
    built = []

    def make_task():
        model = Counting(4, 1)
        optimiser = torch.optim.Adam(model.parameters())
        built.append((model, optimiser, copy.deepcopy(model.state_dict())))

        def train(model, _):
            while True:
                model(X.to(DEVICE)).sum().backward()
                optimiser.step()

        return Task(model, AMOUNTS, train=train)

    learner, (model, optimiser, state) = start(kits, make_task), built[-1]
    assert (learner.task.model, model.calls, len(optimiser.state)) == (model, 0, 0)
    assert torch.equal(model.weight.cpu(), state["weight"])


def test_a_lazy_model_and_one_that_cannot_be_copied_train(kits):
    def make_task(_):
        model = nn.Sequential(nn.LazyLinear(5), nn.Linear(5, 3))
        model.lock = (n for n in ())
        return Task(model, DATA)

    assert run_task(kits("abc"), make_task).history.model.round == 3


def test_leaving_a_loop_by_sys_exit_is_a_failure(kits):
    task = Task(nn.Linear(4, 3), DATA, train=lambda _, number: number == 2 and sys.exit(0))
    learner = start(kits, lambda: task)
    with pytest.raises(TrainingError, match="SystemExit"):
        learner.train(learner.starting_model(reseed=False), 2, 0, ())


def test_a_loop_may_leave_inference_tensors(kits):
    def build():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))

    def train(model, _):
        fit(model, DATA, Training())
        with torch.inference_mode():
            model.half().float()

    federation = run_task(kits("abc"), lambda _: Task(build(), DATA, train=train))
    assert released(federation, build())[1].num_batches_tracked == 6


def test_training_that_changes_nothing_says_so_and_exports_nothing(kits, caplog, tmp_path):
    def train(model, _):
        fit(copy.deepcopy(model), DATA, Training())

    federation = run_task(kits("abc"), lambda _: Task(nn.Linear(4, 3), DATA, train=train))
    assert "round 1: training changed nothing at any site" in caplog.text
    with pytest.raises(HaltedError, match="training changed nothing"):
        export(save(federation, "a"), tmp_path / "model")


def test_an_optimiser_on_another_model_is_noticed_although_batch_norm_moves(kits, caplog):
    def make_task(_):
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        return Task(model, DATA, train=lambda model, _: model(X.to(DEVICE)))

    run_task(kits("abc", run={"rounds": 1}), make_task)
    assert "round 1: training changed no parameter at any site" in caplog.text
    assert caplog.text.count("A loop must optimise the model") == 3


@pytest.mark.parametrize("sites", ["abc", "abcd"])
def test_a_site_whose_data_suggests_another_loss_than_the_others_does_not_train_with_it(
    kits, sites
):
    def make_task(name):
        return Task(nn.Linear(4, 1), AMOUNTS if name in "cd" else TensorDataset(X, X[:, 0] > 0))

    with pytest.raises(SetupError, match="is mean squared error, but the others train with binary"):
        run_task(kits(sites), make_task)


class Joined(nn.Linear):
    def forward(self, inputs):
        return super().forward(torch.cat([inputs["scan"], inputs["labs"]], 1))


class Detached(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.detach())


def private():
    model = nn.Linear(4, 3).to(DEVICE)
    model, optimiser, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.2),
        data_loader=DataLoader(DATA, 20),
        noise_multiplier=0.8,
        max_grad_norm=1,
    )

    def train(model, _):
        for inputs, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
            optimiser.step()

    return Task(model, loader, train=train)


def padded(items):
    inputs, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(inputs, batch_first=True).transpose(1, 2), torch.stack(labels)


RAGGED = [(x.repeat(1 + n % 3, 1), y) for n, (x, y) in enumerate(DATA)]
POOLED = nn.AdaptiveAvgPool1d(1), nn.Flatten()
TASKS = {
    "one logit": (lambda: Task(nn.Linear(4, 1), TensorDataset(X, X[:, 0] > 0)), None),
    "two inputs": (
        lambda: Task(Joined(4, 3), [({"scan": x[:3], "labs": x[3:]}, y) for x, y in DATA]),
        None,
    ),
    "opacus": (private, None),
    "regression": (lambda: Task(nn.Linear(4, 1), AMOUNTS), "not give each example one label"),
    "tokens": (
        lambda: Task(nn.EmbeddingBag(9, 3), TensorDataset(X.abs().long(), DATA.tensors[1])),
        "not all continuous",
    ),
    "no gradient": (lambda: Task(Detached(4, 3), DATA), "needs a gradient by the input"),
    "padded": (
        lambda: Task(nn.Sequential(*POOLED, nn.Linear(4, 3)), RAGGED, collate=padded),
        "differ in length",
    ),
    "unsupervised": (
        lambda: Task(nn.Linear(4, 4), list(X), loss=lambda m, x: (m(x) - x).norm()),
        "not known to be a classifier",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TASKS)
def test_any_task_trains_by_default_and_none_is_called_clean_unexamined(kits, name):
    (make_task, reason), made = TASKS[name], kits("abc")
    _, checks = TorchLearner(lambda _: make_task(), made["a"], DEVICE, rehearse=True).summary()
    state = summary.status(run_task(made, lambda _: make_task()).history)
    assert (state["state"], state["model_round"], state["audited"]) == ("finished", 3, not reason)
    assert checks.startswith(state["checks"])
    assert (reason or "checks: the bound, the scan, the audit") in checks
    assert ("nobody has looked for a backdoor" in state["checks"]) == bool(reason)


def test_a_compiled_models_layers_follow_its_calls_and_its_names_have_no_prefix(kits):
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first = nn.Linear(5, 3), torch.compile(nn.Linear(4, 5), backend="eager")

        def forward(self, inputs):
            return self.last(self.first(inputs))

    model = torch.compile(Backwards(), backend="eager")
    model(X)
    slots = start(kits, lambda: Task(model, DATA)).adapter.layout.slots
    assert {slot.names[0]: slot.layer for slot in slots if slot.shape[1:]} == {
        "first.weight": 0,
        "last.weight": 1,
    }
