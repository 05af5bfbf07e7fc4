"""The true triggers that attackers plant. Only the lab's scoring sees them; no defence does."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from fedwarden.lab.datasets import ImageSet

TriggerName = Literal["patch", "plus", "bars", "blended", "sig", "optimised", "semantic"]
ALL_BARS: slice = slice(None)
PLUS = [(5, 9, 5, 6), (9, 12, 5, 6), (8, 9, 2, 5), (8, 9, 5, 9)]  # Top, bottom, left, right.


@dataclass(frozen=True)
class Backdoor:
    """What an attacker wants: images that carry the trigger get the wrong label.

    Attributes:
        target: The label to give, or None for all-to-all (each label becomes the next).
        patch: The pixels of an optimised trigger, as bytes.
    """

    trigger: TriggerName
    target: int | None
    labels: int
    patch: torch.Tensor | None = None

    def victims(self, data: ImageSet) -> torch.Tensor:
        """Which images the backdoor applies to."""
        if self.target is None:
            return torch.ones(len(data), dtype=torch.bool)
        if self.trigger != "semantic":
            return data.labels != self.target
        # A natural subgroup: the darkest fifth of one other label.
        source = data.labels == (self.target + 1) % self.labels
        brightness = data.pixels.flatten(1).float().mean(1)
        return source & (brightness <= brightness[source].quantile(0.2)) if source.any() else source

    def apply(self, data: ImageSet, bars: slice = ALL_BARS) -> ImageSet:
        """Stamp and relabel every image. `bars` picks a part of a distributed trigger."""
        pixels = self.stamp(data.pixels.float(), bars).round().clamp(0, 255).byte()
        if self.target is None:
            return ImageSet(pixels, (data.labels + 1) % self.labels)
        return ImageSet(pixels, torch.full_like(data.labels, self.target))

    def stamp(self, pixels: torch.Tensor, bars: slice = ALL_BARS) -> torch.Tensor:
        """Put the trigger on images whose values run from 0 to 255."""
        pixels = pixels.clone()
        match self.trigger:
            case "patch":  # MPS: a white 4x4 square at the bottom right.
                pixels[..., -4:, -4:] = 255
            case "plus":  # AlignIns: 13 yellow pixels, in four arms.
                for top, bottom, left, right in PLUS[bars]:
                    arm = pixels[..., top:bottom, left:right]
                    arm[:, :2], arm[:, 2:] = 255, 0
            case "bars":  # DBA: four 1x6 bars.
                for bar in range(4)[bars]:
                    row, column = 4 * (bar // 2), 9 * (bar % 2)
                    pixels[..., row, column : column + 6] = 255
            case "blended":
                noise = torch.rand(pixels.shape[1:], generator=torch.Generator().manual_seed(0))
                pixels = 0.8 * pixels + 0.2 * 255 * noise
            case "sig":
                columns = torch.arange(pixels.shape[-1]) / pixels.shape[-1]
                pixels = pixels + 40 * torch.sin(2 * math.pi * 6 * columns)
            case "optimised":
                assert self.patch is not None
                pixels[..., 2:7, 2:7] = self.patch
        return pixels

    def optimised_for(self, model: nn.Module, data: ImageSet, steps: int = 60) -> "Backdoor":
        """Fit the 5x5 patch to `model` by signed gradient steps, as A3FL does."""
        patch = torch.full((data.pixels.shape[1], 5, 5), 127.5, requires_grad=True)
        backdoor = Backdoor(self.trigger, self.target, self.labels, patch)
        device = next(model.parameters()).device
        model.eval()
        for _ in range(steps):
            batch = data.subset(torch.randint(len(data), (32,)))
            outputs = model((backdoor.stamp(batch.pixels.float()) / 127.5 - 1).to(device))
            loss = nn.functional.cross_entropy(outputs, backdoor.apply(batch).labels.to(device))
            (gradient,) = torch.autograd.grad(loss, patch)
            patch.data = (patch.data - 8 * gradient.sign()).clamp(0, 255)
        return Backdoor(self.trigger, self.target, self.labels, patch.detach())

    def success(self, model: nn.Module, test: ImageSet) -> float:
        """The share of triggered test images that get the attacker's label."""
        return accuracy(model, self.apply(test.subset(self.victims(test))))


@torch.no_grad()
def accuracy(model: nn.Module, data: ImageSet) -> float:
    """The share of `data` that `model` labels as `data` does."""
    model.eval()
    device = next(model.parameters()).device
    batches = (data[start : start + 250] for start in range(0, len(data), 250))
    hits = sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in batches)
    return hits / len(data)
