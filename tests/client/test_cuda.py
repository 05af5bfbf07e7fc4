"""What only a GPU can show. The other tests of torch code also run on one where there is one."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.protocol.store import model_name
from fedwarden.client.training.devices import pick_device
from fedwarden.client.training.loop import proximal
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import Federation
from fedwarden.lab.repeatable import RepeatableLearner
from support import attacked_task
from support.odd_task import Odd
from support.scripted import outcomes
from support.torch_runs import run_task

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("rule", ["off", "alignins"])
def test_cpu_and_cuda_sites_remove_a_backdoor_and_hold_the_same_bits(kits, rule):
    made = kits("abc", run={"rounds": 10}, screening={"rule": rule, "budget": 0.5})
    devices = {"a": "cpu", "b": "cuda", "c": "cuda"}
    learners = {
        name: RepeatableLearner(attacked_task.make_task, kit, pick_device(devices[name]))
        for name, kit in made.items()
    }
    federation = Federation(made, learners)
    federation.run()
    ((number, labels, outcome),) = outcomes(federation.history)
    assert (number, labels) == (10, (attacked_task.TARGET,))
    assert outcome in ("repaired", "rolled_back")
    final = model_name(federation.history.model.digest)
    assert len({federation.stores[name].blobs[final] for name in made}) == 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.cell(inputs[..., None])[0][:, -1])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 16), nn.Linear(16, 3)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, inputs):
        return self.head(self.block(self.embed(inputs[..., None])).mean(1))


@pytest.mark.parametrize("network", [Odd, Recurrent, Attending])
def test_models_with_kernels_of_their_own_train_and_are_audited(kits, network):
    data = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)
    history = run_task(kits("abc"), lambda _: Task(network(), data)).history
    assert (history.step, history.model.round, history.model.audited) == (Step.FINISHED, 3, True)


@pytest.mark.parametrize("fused", [False, True])
def test_fedprox_pulls_as_hard_under_a_gradient_scaler(fused):
    model = nn.Linear(4, 3, device="cuda")
    nn.init.zeros_(model.bias)
    optimiser, scaler = (
        torch.optim.SGD(model.parameters(), 0.1, fused=fused),
        torch.amp.GradScaler(),
    )
    with proximal(model, 3):
        for _ in range(200):
            optimiser.zero_grad()
            scaler.scale(0.5 * (model.bias - 1).square().sum()).backward()
            scaler.step(optimiser)
            scaler.update()
    assert model.bias.tolist() == pytest.approx([1 / (1 + 3)] * 3, rel=1e-4)
