"""Trigger inversion (MPS equations 6 and 7): the smallest mask and pattern that force a label.

Several triggers are optimised side by side in one batch, with no host synchronisation between
iterations unless their targets are being learned.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from fedwarden.client.defence.classifier import Classifier
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.sample import Sample

ADAM_BETAS = 0.5, 0.9  # As in Neural Cleanse.
# Annealing. The mask's cost starts this many times higher, and is back to normal halfway through.
EARLY_PRESSURE = 4
# From this point of the inversion on, a trigger with less than this success has its mask's cost
# multiplied by this in each iteration.
EASING_FROM, EASING_BELOW, EASING = 0.3, 0.3, 0.85
SLOWING_PART = 3  # The learning rate falls to zero over the last third.
DRIFT_MEMORY = 0.85  # All-to-all: the weight that earlier iterations keep in the choice of targets.
_NEVER_ITSELF = 1e6  # A cost that keeps the matching from giving a label its own number.


@dataclass(frozen=True)
class Recipe:
    """How to invert.

    Attributes:
        inputs: Inputs for each trigger in each iteration.
        mask_weight: The cost of a mask that covers everything, against cross-entropy.
        mask_start, pattern_start: Logits. An opaque start sees triggers that act only when whole,
            where a transparent one settles on the nearest natural shortcut.
        anneal: Press harder on the mask at first, ease off where the label stays out of reach,
            and slow down at the end.
        bounded: Keep the pattern within the range of the inputs.
    """

    iterations: int = 50
    inputs: int = 8
    learning_rate: float = 0.4
    mask_weight: float = 15.0
    mask_start: float = 1.0
    pattern_start: float = 0.0
    anneal: bool = True
    bounded: bool = True


def stamp(inputs: torch.Tensor, trigger: Trigger, strength: float = 1.0) -> torch.Tensor:
    """Put a trigger on `inputs`, with its mask multiplied by `strength`."""
    mask = (strength * torch.tensor(trigger.mask).to(inputs)).clamp(max=1)
    return torch.lerp(inputs, torch.tensor(trigger.pattern).to(inputs), mask)


def invert(
    classifier: Classifier,
    sample: Sample,
    labels: Sequence[int | None],
    recipe: Recipe,
    reward: Callable[[], torch.Tensor] | None = None,
) -> list[Trigger]:
    """Invert one trigger for each label on the loaded model.

    Args:
        labels: None asks for an all-to-all trigger, which gives each label a different wrong one.
        reward: Called after each forward pass for a value, one for each input, to maximise too.
    """
    group = max(1, classifier.batch // recipe.inputs)
    parts = (labels[start : start + group] for start in range(0, len(labels), group))
    return [
        trigger for part in parts for trigger in _invert(classifier, sample, part, recipe, reward)
    ]


def _invert(
    classifier: Classifier,
    sample: Sample,
    labels: Sequence[int | None],
    recipe: Recipe,
    reward: Callable[[], torch.Tensor] | None,
) -> list[Trigger]:
    count, device, shape = len(labels), classifier.device, sample.inputs.shape[1:]
    every = torch.arange(classifier.labels, device=device)
    targets = torch.stack(
        [every.roll(-1) if n is None else torch.full_like(every, n) for n in labels]
    )
    # Batches are balanced over the labels, so that a skewed site does not invert for one alone.
    chances = (targets != every)[:, sample.labels] / sample.labels.bincount()[sample.labels]
    masks = torch.full((count, 1, *classifier.mask_shape), recipe.mask_start, device=device)
    patterns = torch.full((count, 1, *shape), recipe.pattern_start, device=device)
    leaves = [masks.requires_grad_(), patterns.requires_grad_()]
    optimiser = torch.optim.Adam(leaves, recipe.learning_rate, betas=ADAM_BETAS)
    weights = torch.full((count,), recipe.mask_weight, device=device)
    confusion = {
        i: torch.zeros(classifier.labels, classifier.labels)
        for i, n in enumerate(labels)
        if n is None
    }

    def pattern() -> torch.Tensor:
        level = patterns.tanh() if recipe.bounded else patterns
        return classifier.low + (classifier.high - classifier.low) * (level + 1) / 2

    for iteration in range(recipe.iterations):
        progress = iteration / recipe.iterations if recipe.anneal else 0.5
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * min(
            1, SLOWING_PART * (1 - progress)
        )
        batch = sample[torch.multinomial(chances, recipe.inputs, replacement=True)]
        mask = masks.sigmoid()
        logits = classifier.logits(torch.lerp(batch.inputs.float(), pattern(), mask).flatten(0, 1))
        logits = logits.unflatten(0, (count, -1))
        for index, seen in confusion.items():
            targets[index] = _likeliest_targets(seen, logits[index].detach(), batch.labels[index])
        wanted = targets.gather(1, batch.labels)
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), wanted, reduction="none")
        pressure = weights * (1 + (EARLY_PRESSURE - 1) * max(0, 1 - 2 * progress))
        loss = losses.mean(1).sum() + (pressure * mask.flatten(1).mean(1)).sum()
        if reward:
            loss = loss - reward().sum() / recipe.inputs
        masks.grad, patterns.grad = torch.autograd.grad(loss, leaves)
        optimiser.step()
        if recipe.anneal and progress > EASING_FROM:
            success = (logits.argmax(2) == wanted).float().mean(1)
            weights = weights * torch.where(success < EASING_BELOW, EASING, 1)
    found = zip(masks.detach().sigmoid(), pattern().detach(), targets.tolist(), strict=True)
    return [
        Trigger(mask=mask[0].cpu().numpy(), pattern=values[0].cpu().numpy(), targets=tuple(row))
        for mask, values, row in found
    ]


def _likeliest_targets(
    seen: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """Update `seen` with where each label is drifting, and match labels to wrong ones."""
    drift = logits.scatter(1, labels[:, None], -torch.inf).softmax(1).nan_to_num()
    seen.mul_(DRIFT_MEMORY).index_add_(0, labels.cpu(), drift.cpu())
    gains = seen - _NEVER_ITSELF * torch.eye(len(seen))
    _, columns = linear_sum_assignment(gains.numpy(), maximize=True)
    return torch.from_numpy(columns)
