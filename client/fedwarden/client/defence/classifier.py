"""A sample of this site's data, and the model as a function from inputs to logits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from fedwarden.client.protocol.interfaces import Quality
from fedwarden.client.training.loading import users_code
from fedwarden.common.errors import SetupError

SAMPLE_SIZE = 512
BATCH_VALUES = 1 << 21  # Input values in one batch, which bounds the memory that an audit takes.


class UnauditableError(SetupError):
    """The task may well train, but it is not of a kind that the audit handles."""


@dataclass(frozen=True)
class Sample:
    inputs: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | torch.Tensor) -> "Sample":
        return Sample(self.inputs[index], self.labels[index])


def _as_sample(batch: Any, device: torch.device) -> Sample:
    if not (isinstance(batch, list | tuple) and len(batch) == 2) or not all(
        isinstance(part, torch.Tensor) for part in batch
    ):
        raise UnauditableError("each item of the data must be a pair (input tensor, label number)")
    inputs, labels = batch
    if labels.numel() != len(inputs) or (labels != labels.long()).any():
        raise UnauditableError("each label must be one whole number")
    return Sample(inputs.to(device), labels.flatten().to(device, torch.long))


def draw(data: Dataset[Any], device: torch.device) -> Sample:
    """A random sample of `data`, the same on every start."""
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))  # type: ignore[arg-type]
    with users_code("reading the data"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # For random transforms.
        chosen = Subset(data, order[:SAMPLE_SIZE].tolist())
        return _as_sample(next(iter(DataLoader(chosen, SAMPLE_SIZE))), device)


class Classifier:
    """Runs whichever checkpoint is loaded, in evaluation mode.

    Attributes:
        low, high: The range of the inputs, by channel or feature where they have those.
        mask_shape: One mask value covers all channels of a pixel.

    Raises:
        SetupError: The model is no classifier of these inputs.
    """

    def __init__(
        self, model: nn.Module, sample: Sample, input_range: tuple[float, float] | None = None
    ) -> None:
        self.model, self.sample, self.device = model, sample, sample.inputs.device
        self.batch = max(1, min(256, BATCH_VALUES // sample.inputs[0].numel()))
        self._half = self._probabilities = False
        with users_code("running the model on a batch of the data"), torch.no_grad():
            outputs = model.eval()(sample.inputs[:2])
        if not isinstance(outputs, torch.Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2:
            got = (
                list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            )
            raise UnauditableError(
                f"the model must return logits of shape (batch, labels), not {got}"
            )
        self.labels: int = outputs.shape[1]
        if stray := [n for n in sample.labels.unique().tolist() if not 0 <= n < self.labels]:
            raise SetupError(
                f"the data has the label {stray[0]}, but the model has 0 to {self.labels - 1}"
            )
        self._probabilities = bool((outputs >= 0).all() and (outputs.sum(1) - 1).abs().max() < 1e-4)
        shape = tuple(sample.inputs.shape[1:])
        channels = len(shape) >= 3 and shape[0] <= 4
        self.mask_shape = (1, *shape[1:]) if channels else shape
        over = [0, *range(2 if channels or len(shape) == 1 else 1, len(shape) + 1)]
        values = sample.inputs.float().nan_to_num()
        self.low, self.high = values.amin(over, keepdim=True)[0], values.amax(over, keepdim=True)[0]
        if input_range:
            self.low, self.high = (torch.full_like(self.low, bound) for bound in input_range)

    def check_differentiable(self) -> None:
        """Refuse a model on which no trigger can be inverted."""
        inputs = self.sample.inputs[:2]
        if not inputs.is_floating_point():
            raise UnauditableError(
                f"the inputs are {inputs.dtype}, and triggers need continuous ones"
            )
        inputs = inputs.clone().requires_grad_()
        try:
            with self.fast():
                torch.autograd.grad(self.logits(inputs).sum(), inputs)
        except RuntimeError as error:
            raise UnauditableError(
                f"it needs a gradient by the input, with no `no_grad` or `detach` between ({error})"
            ) from None

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self._half):
            outputs: torch.Tensor = self.model(inputs.to(self.sample.inputs.dtype)).float()
        return outputs.clamp(min=1e-30).log() if self._probabilities else outputs

    @torch.no_grad()
    def predict(self, inputs: torch.Tensor) -> torch.Tensor:
        self.model.eval()  # In training mode, BatchNorm would change the model.
        return torch.cat([self.logits(part) for part in inputs.split(self.batch)])

    def quality(self, sample: Sample) -> Quality:
        logits = self.predict(sample.inputs)
        loss = float(nn.functional.cross_entropy(logits, sample.labels, reduction="sum"))
        correct = int((logits.argmax(1) == sample.labels).sum()) if math.isfinite(loss) else 0
        return Quality(correct, len(sample), loss)

    def quality_on(self, data: Dataset[Any]) -> Quality:
        with users_code("reading the holdout"):
            parts = [self.quality(_as_sample(b, self.device)) for b in DataLoader(data, self.batch)]
        return Quality(
            sum(part.correct for part in parts),
            sum(part.examples for part in parts),
            sum(part.loss for part in parts),
        )

    @contextmanager
    def fast(self) -> Iterator[None]:
        """Prepare for many passes, with gradients: in bfloat16 where that changes little."""
        inputs = self.sample.inputs[:16]
        exact = self.predict(inputs)
        self._half = (
            inputs.ndim >= 4 and inputs.dtype == torch.float32 and _has_bfloat16(self.device)
        )
        try:
            self._half &= bool((self.predict(inputs) - exact).abs().mean() < 0.03 * exact.std())
        except RuntimeError:  # An operation with no bfloat16 kernel.
            self._half = False
        # cuDNN differentiates recurrent layers only in training mode.
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        cudnn, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, not recurrent
        try:
            yield
        finally:
            self._half, torch.backends.cudnn.enabled = False, cudnn


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
