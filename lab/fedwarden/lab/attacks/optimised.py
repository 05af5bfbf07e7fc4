"""Patches that are fitted to the model under attack."""

import copy
from dataclasses import replace

import torch
from torch import nn

from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Training
from fedwarden.lab.attacks.triggers import Backdoor
from fedwarden.lab.datasets import Examples

STEPS, STEP_SIZE, BATCH = 60, 8, 32


def fitted(backdoor: Backdoor, model: nn.Module, data: Examples) -> Backdoor:
    """Fit the 5x5 patch by signed gradient steps.

    A3FL's must also work on a copy of the model that has been trained to ignore it.
    """
    grey = torch.full((data.values.shape[1], 5, 5), 127.5)
    if backdoor.patch is None:
        backdoor = _stepped(replace(backdoor, patch=grey), [model], data)
    if backdoor.trigger != "a3fl":
        return backdoor
    hardened, part = copy.deepcopy(model), data.subset(slice(8 * BATCH))
    fit(hardened, Examples(backdoor.apply(part).values, part.labels), Training())
    return _stepped(backdoor, [model, hardened], data)


def _stepped(backdoor: Backdoor, models: list[nn.Module], data: Examples) -> Backdoor:
    assert backdoor.patch is not None
    patch, device = backdoor.patch.clone().requires_grad_(), next(models[0].parameters()).device
    for _ in range(STEPS):
        batch = data.subset(torch.randint(len(data), (BATCH,)))
        inputs = (replace(backdoor, patch=patch).stamp(batch.values.float()) / 127.5 - 1).to(device)
        wanted = backdoor.apply(batch).labels.to(device)
        losses = [nn.functional.cross_entropy(model.eval()(inputs), wanted) for model in models]
        (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), patch)
        patch.data = (patch.data - STEP_SIZE * gradient.sign()).clamp(0, 255)
    return replace(backdoor, patch=patch.detach())
