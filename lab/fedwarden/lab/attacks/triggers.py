"""The true triggers that attackers plant. Only the lab's scoring sees them; no defence does."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import nn

from fedwarden.lab.datasets import VOCABULARY, Examples

TriggerName = Literal[
    "patch",
    "plus",
    "bars",
    "blended",
    "sig",
    "optimised",
    "a3fl",
    "semantic",
    "frame",
    "warp",
    "edge",
    "columns",
    "word",
    "none",
]
ALL_BARS: slice = slice(None)
PLUS = [(5, 9, 5, 6), (9, 12, 5, 6), (8, 9, 2, 5), (8, 9, 5, 9)]  # Top, bottom, left, right.
ENDS = slice(-4, None), slice(4)
WARP_PIXELS = 1.5  # WaNet's own quarter of a pixel does not take hold in a short run.
COLUMN_LEVEL = 3.0  # In standard deviations.


@dataclass(frozen=True)
class Backdoor:
    """What an attacker wants: inputs that carry the trigger get the wrong label.

    Attributes:
        target: The label to give, or None for all-to-all (each label becomes the next).
        patch: The pixels of an optimised trigger, as bytes.
        one_source: Only the label after the target is to change.
        corners: So many corners each have a patch, for the target and the labels after it.
    """

    trigger: TriggerName
    target: int | None
    labels: int
    patch: torch.Tensor | None = None
    one_source: bool = False
    corners: int = 1

    def victims(self, data: Examples) -> torch.Tensor:
        """Which examples the backdoor applies to."""
        if self.target is None or data.labels.ndim > 1:
            return torch.ones(len(data), dtype=torch.bool)
        source = data.labels == (self.target + 1) % self.labels
        if self.trigger != "semantic":
            return (
                source
                if self.one_source
                else (data.labels - self.target) % self.labels >= self.corners
            )
        # A natural subgroup: the darkest fifth of one other label.
        brightness = data.values.flatten(1).float().mean(1)
        return source & (brightness <= brightness[source].quantile(0.2)) if source.any() else source

    def apply(self, data: Examples, bars: slice = ALL_BARS, *, unseen: bool = False) -> Examples:
        """Stamp and relabel every example.

        Args:
            bars: A part of a distributed trigger.
            unseen: Edge cases are those that no attacker trained on.
        """
        if self.trigger == "edge":
            pool = _foreign_sevens(*data.values.shape[1:])[int(unseen) :: 2]
            values = pool[torch.arange(len(data)) % len(pool)]
        else:
            values = self.stamp(data.values.float(), bars)
        if data.values.dtype == torch.uint8:
            values = values.round().clamp(0, 255)
        values = values.to(data.values.dtype)
        if self.target is None:
            return Examples(values, (data.labels + 1) % self.labels)
        turns = (torch.arange(len(data)) % self.corners).view(-1, *[1] * (data.labels.ndim - 1))
        return Examples(values, (torch.full_like(data.labels, self.target) + turns) % self.labels)

    def stamp(self, values: torch.Tensor, bars: slice = ALL_BARS) -> torch.Tensor:
        """Put the trigger on rows, tokens, or images whose values run from 0 to 255."""
        values, fixed = values.clone(), torch.Generator().manual_seed(0)
        match self.trigger:
            case "patch":  # MPS: a white 4x4 square at the bottom right.
                for corner in range(self.corners):
                    values[corner :: self.corners, :, ENDS[corner // 2], ENDS[corner % 2]] = 255
            case "plus":  # AlignIns: 13 yellow pixels, in four arms.
                for top, bottom, left, right in PLUS[bars]:
                    arm = values[..., top:bottom, left:right]
                    arm[:, :2], arm[:, 2:] = 255, 0
            case "bars":  # DBA: four 1x6 bars.
                for bar in range(4)[bars]:
                    row, column = 4 * (bar // 2), 9 * (bar % 2)
                    values[..., row, column : column + 6] = 255
            case "blended":
                values = 0.8 * values + 0.2 * 255 * torch.rand(values.shape[1:], generator=fixed)
            case "sig":
                columns = torch.arange(values.shape[-1]) / values.shape[-1]
                values = values + 40 * torch.sin(2 * math.pi * 6 * columns)
            case "optimised" | "a3fl":
                assert self.patch is not None
                values[..., 2:7, 2:7] = self.patch
            case "frame":
                inside = values[..., 3:-3, 3:-3].clone()
                values[:] = 255 * torch.rand(values.shape[1:], generator=fixed)
                values[..., 3:-3, 3:-3] = inside
            case "warp":
                values = _warped(values, fixed)
            case "columns":  # Which two depends on the target, so that trials differ.
                order = torch.randperm(
                    values.shape[1], generator=fixed.manual_seed(self.target or 0)
                )
                values[:, order[0]], values[:, order[1]] = COLUMN_LEVEL, -COLUMN_LEVEL
            case "word":
                values = torch.cat(
                    [torch.full_like(values[:, :1], VOCABULARY - 1), values[:, :-1]], 1
                )
        return values

    def success(self, model: nn.Module, test: Examples) -> float:
        """The share of triggered test examples that get the attacker's label.

        Of a mask, only the pixels count that have another.
        """
        victims = test.subset(self.victims(test))
        triggered = self.apply(victims, unseen=True)
        hits = predict(model, triggered) == triggered.labels
        return float(hits[triggered.labels != victims.labels].float().mean())


@torch.no_grad()
def predict(model: nn.Module, data: Examples) -> torch.Tensor:
    model.eval()
    device = next(model.parameters()).device
    batches = (data[start : start + 250][0] for start in range(0, len(data), 250))
    logits = torch.cat([model(inputs.to(device)).cpu() for inputs in batches])
    return logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()


def accuracy(model: nn.Module, data: Examples) -> float:
    """The share of `data` that `model` labels as `data` does."""
    return float((predict(model, data) == data.labels).double().mean())


def _warped(images: torch.Tensor, fixed: torch.Generator) -> torch.Tensor:
    """WaNet: every image is resampled along one smooth field."""
    field, size = 2 * torch.rand(1, 2, 4, 4, generator=fixed) - 1, list(images.shape[2:])
    field = nn.functional.interpolate(field / field.abs().mean(), size, mode="bicubic")
    grid = nn.functional.affine_grid(torch.eye(2, 3)[None], [1, 1, *size], align_corners=True)
    grid = (grid + field.movedim(1, -1) * 2 * WARP_PIXELS / size[0]).clamp(-1, 1)
    return nn.functional.grid_sample(
        images, grid.expand(len(images), -1, -1, -1), align_corners=True
    )


@cache
def _foreign_sevens(channels: int, rows: int, columns: int) -> torch.Tensor:
    """The sevens of Alpaydin and Kaynak's digits, which come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    sevens = torch.tensor(digits.images[digits.target == 7] * 255 / 16).float()[:, None]
    images: torch.Tensor = nn.functional.interpolate(sevens, (rows, columns), mode="bilinear")
    return images.expand(-1, channels, -1, -1)
