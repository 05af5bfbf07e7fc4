"""Trigger inversion (MPS equations 6 and 7): the smallest mask and pattern that force a label.

Several triggers are optimised side by side in one batch, with no host synchronisation between
iterations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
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
FAINT_MASK = 0.2
STEERED = 0.6  # The part of an inversion that a second model steers.
SLOWING_PART = 3  # The learning rate falls to zero over the last third.

Margins = Callable[[torch.Tensor], torch.Tensor]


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
        faint: Search only for a pattern, under a faint mask over all of the input.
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
    faint: bool = False


def stamp(inputs: torch.Tensor, trigger: Trigger, strength: float = 1.0) -> torch.Tensor:
    """Put a trigger on `inputs`, with its mask multiplied by `strength`."""
    mask = (strength * torch.tensor(trigger.mask).to(inputs)).clamp(max=1)
    return torch.lerp(inputs, torch.tensor(trigger.pattern).to(inputs), mask)


def invert(
    classifier: Classifier,
    sample: Sample,
    labels: Sequence[int],
    recipe: Recipe,
    reward: Callable[[], torch.Tensor] | None = None,
    source: int | None = None,
    unmoved: Margins | None = None,
) -> list[Trigger]:
    """Invert one trigger for each label on the loaded model.

    Args:
        reward: Called after each forward pass for a value, one for each input, to maximise too.
        source: The one label whose inputs the triggers need to change.
        unmoved: Another model, which the triggers must at first leave as it is. That steers them
            away from what both models know. They then settle on the loaded model alone.
    """
    recipe = replace(recipe, inputs=min(recipe.inputs, classifier.batch))
    every = torch.arange(classifier.labels, device=classifier.device)
    targets = torch.tensor(labels, device=classifier.device)[:, None].expand(-1, len(every))
    if source is not None:
        targets = targets.where(every == source, every)
    parts = targets.split(classifier.batch // recipe.inputs) if labels else ()
    found = (_invert(classifier, sample, part, recipe, reward, unmoved) for part in parts)
    return [trigger for triggers in found for trigger in triggers]


def _invert(
    classifier: Classifier,
    sample: Sample,
    targets: torch.Tensor,
    recipe: Recipe,
    reward: Callable[[], torch.Tensor] | None,
    unmoved: Margins | None,
) -> list[Trigger]:
    count, device, shape = len(targets), classifier.device, sample.inputs.shape[1:]
    goals, aimed = classifier.aim(targets, sample.labels)
    # Batches are balanced over the labels, so that a skewed site does not invert for one alone.
    chances = aimed / sample.labels.bincount()[sample.labels]
    masks = torch.full((count, 1, *classifier.mask_shape), recipe.mask_start, device=device)
    patterns = torch.full((count, 1, *shape), recipe.pattern_start, device=device)
    leaves = [leaf.requires_grad_() for leaf in ([patterns] if recipe.faint else [masks, patterns])]
    if recipe.faint:
        masks.fill_(FAINT_MASK).logit_()
    # In a mask, only the pixels count that lack the label.
    lacking = None if classifier.pixels == 1 else classifier.predict(sample.inputs) < 0
    optimiser = torch.optim.Adam(leaves, recipe.learning_rate, betas=ADAM_BETAS)
    weights = torch.full((count,), recipe.mask_weight, device=device)

    def pattern() -> torch.Tensor:
        level = patterns.tanh() if recipe.bounded else patterns
        return classifier.low + (classifier.high - classifier.low) * (level + 1) / 2

    for iteration in range(recipe.iterations):
        progress = iteration / recipe.iterations if recipe.anneal else 0.5
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * min(
            1, SLOWING_PART * (1 - progress)
        )
        rows = torch.multinomial(chances, recipe.inputs, replacement=True)
        mask, wanted = masks.sigmoid(), goals.gather(1, rows).flatten()
        stamped = torch.lerp(sample.inputs[rows].float(), pattern(), mask).flatten(0, 1)
        each = torch.arange(len(wanted))
        margins = classifier.margins(stamped)[each, wanted].view(count, -1)
        losses = nn.functional.softplus(-margins)  # For one label each, that is cross-entropy.
        if unmoved and progress < STEERED:
            losses = losses + nn.functional.softplus(unmoved(stamped)[each, wanted].view(count, -1))
        if lacking is not None:
            counted = lacking[rows.flatten(), wanted].view(count, -1).float()
            losses = losses * counted / counted.mean(1, keepdim=True).clamp(min=1e-3)
        pressure = weights * (1 + (EARLY_PRESSURE - 1) * max(0, 1 - 2 * progress))
        loss = losses.mean(1).sum() + (pressure * mask.flatten(1).mean(1)).sum()
        if reward:
            loss = loss - reward().sum() / recipe.inputs
        optimiser.zero_grad()
        loss.backward(inputs=leaves)
        optimiser.step()
        if recipe.anneal and progress > EASING_FROM:
            success = (margins > 0).float().mean(1)
            weights = weights * torch.where(success < EASING_BELOW, EASING, 1)
    found = zip(masks.detach().sigmoid(), pattern().detach(), targets.tolist(), strict=True)
    return [
        Trigger(mask=mask[0].cpu().numpy(), pattern=values[0].cpu().numpy(), targets=tuple(row))
        for mask, values, row in found
    ]
