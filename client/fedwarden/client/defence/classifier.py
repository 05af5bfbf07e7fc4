"""The model as the audit sees it: a differentiable function from inputs to logits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fedwarden.client.defence.sample import Sample
from fedwarden.client.training.classification import Classification
from fedwarden.common.errors import UnknownTaskError

MAX_CHANNELS = 4  # An input whose first of three or more axes is this short is taken for an image.
# bfloat16 is used if it moves these many inputs' logits by under this share of their spread.
PRECISION_INPUTS, PRECISION_TOLERANCE = 16, 0.03


class Classifier:
    """Runs whichever checkpoint is loaded, in evaluation mode.

    Attributes:
        low, high: The range of the inputs, by channel or feature where they have those.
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
        self.labels, self.batch, self._logits = kind.labels, batch, kind.logits
        self._half = False
        shape = tuple(sample.inputs.shape[1:])
        channels = len(shape) >= 3 and shape[0] <= MAX_CHANNELS
        self.mask_shape = (1, *shape[1:]) if channels else shape
        over = [0, *range(2 if channels or len(shape) == 1 else 1, len(shape) + 1)]
        values = sample.inputs.float().nan_to_num()
        self.low, self.high = values.amin(over, keepdim=True)[0], values.amax(over, keepdim=True)[0]
        if input_range:
            self.low, self.high = (torch.full_like(self.low, bound) for bound in input_range)
        self._check_differentiable()

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self._half):
            return self._logits(inputs.to(self.sample.inputs.dtype)).float()

    @torch.no_grad()
    def predict(self, inputs: torch.Tensor) -> torch.Tensor:
        self.model.eval()  # In training mode, BatchNorm would change the model.
        return torch.cat([self.logits(part) for part in inputs.split(self.batch)])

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
        # cuDNN differentiates recurrent layers only in training mode.
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        cudnn, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, not recurrent
        try:
            yield
        finally:
            self._half, torch.backends.cudnn.enabled = False, cudnn

    def _check_differentiable(self) -> None:
        inputs = self.sample.inputs[:2].clone().requires_grad_()
        try:
            with self.fast():
                torch.autograd.grad(self.logits(inputs).sum(), inputs)
        except RuntimeError as error:
            raise UnknownTaskError(
                f"it needs a gradient by the input, with no `no_grad` or `detach` between ({error})"
            ) from None


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
