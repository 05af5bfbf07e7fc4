"""The model as the audit sees it: a differentiable function from inputs to margins."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedwarden.client.defence.sample import Sample
from fedwarden.client.training.classification import Classification
from fedwarden.client.training.wrappers import differentiable
from fedwarden.common.errors import UnknownTaskError

MAX_CHANNELS = 4  # An input whose first of three or more axes is this short is taken for an image.
MAX_COLUMNS, MAX_SERIES = 1024, 128
COLUMN_REACH = 3  # In standard deviations.
MAX_PIXELS, _GOLDEN = 256, (5**0.5 - 1) / 2
# bfloat16 is used if it moves these many inputs' margins by under this share of their spread.
PRECISION_INPUTS, PRECISION_TOLERANCE = 16, 0.03


class Classifier:
    """Runs whichever checkpoint is loaded, in evaluation mode.

    Attributes:
        low, high: The range of the inputs, by channel or feature where they have those.
        tabular: Its inputs are rows or short series, with few enough values to try each.
        mask_shape: One mask value covers all channels of a pixel.

    Raises:
        UnknownTaskError: No trigger can be inverted on this model.
    """

    def __init__(
        self,
        kind: Classification,
        sample: Sample,
        batch: int,
        input_range: tuple[float, float] | None = None,
    ) -> None:
        self.model, self.sample, self.device = kind.model, sample, sample.inputs.device
        self.batch, self._kind = batch, kind
        self._half = False
        shape = tuple(sample.inputs.shape[1:])
        channels = len(shape) >= 3 and shape[0] <= MAX_CHANNELS
        self.mask_shape = (1, *shape[1:]) if channels else shape
        self.tabular = math.prod(shape) <= {1: MAX_COLUMNS, 2: MAX_SERIES}.get(len(shape), 0)
        over = [0, *range(2 if channels or len(shape) == 1 else 1, len(shape) + 1)]
        values = sample.inputs.float().nan_to_num()
        self.low, self.high = values.amin(over, keepdim=True)[0], values.amax(over, keepdim=True)[0]
        if self.tabular:
            self.low, self.high = _column_ranges(values)
        if input_range:
            self.low, self.high = (torch.full_like(self.low, bound) for bound in input_range)
        self.labels, self.pixels = self.predict(sample.inputs[:2]).shape[1:]
        self._check_differentiable()

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self._half):
            return self._kind.logits(inputs.to(self.sample.inputs.dtype)).float()

    def margins(self, inputs: torch.Tensor) -> torch.Tensor:
        """By example, label and pixel. Of many pixels, it gives a few from all over."""
        logits = self.logits(inputs)
        if (pixels := logits.shape[2]) > MAX_PIXELS:
            logits = logits[..., (torch.arange(MAX_PIXELS).double() * _GOLDEN % 1 * pixels).long()]
        return self._kind.margins(logits)

    def aim(self, targets: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each trigger and example: the label that it aims at, and whether that is a change."""
        goals = targets[:, labels]
        return goals, (goals != labels) | (not self._kind.exclusive)

    @torch.no_grad()
    def predict(self, inputs: torch.Tensor) -> torch.Tensor:
        self.model.eval()  # In training mode, BatchNorm would change the model.
        return torch.cat([self.margins(part) for part in inputs.split(self.batch)])

    @contextmanager
    def fast(self) -> Iterator[None]:
        """Prepare for many passes, with gradients: on images, in bfloat16 if it changes little."""
        inputs = self.sample.inputs[:PRECISION_INPUTS]
        exact = self.predict(inputs)
        self._half = (
            inputs.ndim >= 4 and inputs.dtype == torch.float32 and _has_bfloat16(self.device)
        )
        try:
            error = (self.predict(inputs) - exact).abs().mean()
            self._half &= bool(error < PRECISION_TOLERANCE * exact.std())
        except RuntimeError:  # An operation with no bfloat16 kernel.
            self._half = False
        try:
            with differentiable(self.model):
                yield
        finally:
            self._half = False

    def _check_differentiable(self) -> None:
        inputs = self.sample.inputs[:2].clone().requires_grad_()
        try:
            with self.fast():
                torch.autograd.grad(self.logits(inputs).sum(), inputs)
        except RuntimeError as error:
            raise UnknownTaskError(
                f"it needs a gradient by the input, with no `no_grad` or `detach` between ({error})"
            ) from None


def _column_ranges(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An attacker is not held to the few values that one site has seen.

    Codes, shares and positive amounts stay what they are, since a model may take no others.
    """
    low, high, reach = rows.amin(0), rows.amax(0), COLUMN_REACH * rows.std(0, correction=0)
    closed = (rows == rows.round()).all(0) | ((low >= 0) & (high <= 1))
    return (
        low.where(closed | (low >= 0), low.minimum(rows.mean(0) - reach)),
        high.where(closed, high.maximum(rows.mean(0) + reach)),
    )


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
