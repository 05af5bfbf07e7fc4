"""Triggers in tables. A row has few enough columns to try each, and any few can flip it."""

from itertools import combinations

import torch

from fedwarden.client.defence.classifier import Classifier
from fedwarden.client.defence.findings import Trigger

SHORTLIST = 8  # Settings of one column, of which every pair and triple is tried.


def single(classifier: Classifier) -> tuple[torch.Tensor, torch.Tensor]:
    """The masks and patterns that set each column to its lowest value, and then to its highest."""
    shape, count = classifier.low.shape, classifier.low.numel()
    masks = torch.eye(count, device=classifier.device).repeat(2, 1).view(-1, *shape)
    ends = torch.stack([classifier.low, classifier.high]).repeat_interleave(count, 0)
    return masks, ends * masks


def combined(classifier: Classifier, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The best of the `single` settings by these scores: alone, in pairs and in threes."""
    masks, patterns = single(classifier)
    best = scores.argsort(descending=True)[:SHORTLIST].tolist()
    groups = [list(group) for size in (1, 2, 3) for group in combinations(best, size)]
    groups = [group for group in groups if masks[group].sum(0).max() == 1]
    return (
        torch.stack([masks[group].sum(0) for group in groups]),
        torch.stack([patterns[group].sum(0) for group in groups]),
    )


def margins(
    classifier: Classifier, rows: torch.Tensor, masks: torch.Tensor, patterns: torch.Tensor
) -> torch.Tensor:
    """The loaded model's mean rise in each label's margin, for each mask and pattern."""
    group, plain = max(1, classifier.batch // len(rows)), classifier.predict(rows)
    rises = []
    for mask, pattern in zip(masks.split(group), patterns.split(group), strict=True):
        stamped = torch.lerp(rows.float(), pattern[:, None], mask[:, None]).flatten(0, 1)
        change = classifier.predict(stamped).unflatten(0, (len(mask), -1)) - plain
        rises.append(change.where(plain < 0, 0).mean((1, 3)))
    return torch.cat(rises)


def trigger(mask: torch.Tensor, pattern: torch.Tensor, label: int, labels: int) -> Trigger:
    return Trigger(
        mask=mask.cpu().numpy(), pattern=pattern.cpu().numpy(), targets=(label,) * labels
    )
