"""A classifier's outputs as logits, whether it returns those or probabilities."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_SOFTMAX = (torch.softmax, torch.Tensor.softmax, torch.special.softmax, nn.functional.softmax)
_SMALLEST_PROBABILITY = 1e-30  # Keeps the logarithm finite.


class _LastSoftmax(TorchFunctionMode):
    """Notes what went into the last softmax, and what came out."""

    input: torch.Tensor
    output: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SOFTMAX and args:
            self.input, self.output = args[0], result
        return result


class Logits:
    """Calls a model, and undoes a final softmax so that cross-entropy does not apply a second."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # By the model's `training` flag, since some models apply a softmax only in evaluation.
        self._gives_probabilities: dict[bool, bool] = {}

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        training = self._model.training
        so_far, softmax = self._gives_probabilities.get(training), _LastSoftmax()
        # Watching slows every operation, so it is done only for a model that needs it.
        watched = so_far is not False and any(self._gives_probabilities.values())
        with softmax if watched else nullcontext():
            outputs: torch.Tensor = self._model(inputs)
        if so_far is False:  # One batch of other values settles it.
            return outputs
        if outputs is softmax.output:
            # Better than the logarithm, which has no gradient once a probability underflows.
            return softmax.input
        self._gives_probabilities[training] = found = _are_probabilities(outputs)
        return outputs.float().clamp(min=_SMALLEST_PROBABILITY).log() if found else outputs


def _are_probabilities(outputs: object) -> bool:
    """Whether no value is negative and each example's add up to one. A NaN counts for neither."""
    if not isinstance(outputs, torch.Tensor) or outputs.ndim < 2 or outputs.shape[1] < 2:
        return False
    if not outputs.is_floating_point():
        return False
    # Under autocast, even float32 outputs may have been rounded to bfloat16 on the way.
    dtype = torch.bfloat16 if torch.is_autocast_enabled(outputs.device.type) else outputs.dtype
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    errors = (outputs.detach().float().sum(1) - 1).abs()
    return not ((outputs < 0).any() or (errors > tolerance).any())
