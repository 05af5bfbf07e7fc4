"""A classifier's outputs as logits, whether it returns those or probabilities."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fedwarden.client.training.outputs import Outputs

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
    """Calls a model, and undoes a final softmax so that cross-entropy does not apply a second.

    Args:
        axis: That of the labels. With None, the outputs are left as they are.
        softmax: It is known to return probabilities in evaluation.
    """

    def __init__(self, model: nn.Module, axis: int | None = 1, *, softmax: bool = False) -> None:
        self._model, self._axis = model, axis
        # By the model's `training` flag, since some models apply a softmax only in evaluation.
        self._gives_probabilities: dict[bool, bool] = {False: True} if softmax else {}

    def outputs(self, *args: Any, **kwargs: Any) -> Outputs:
        training = self._model.training
        so_far, softmax = self._gives_probabilities.get(training), _LastSoftmax()
        # Watching slows every operation, so it is done only for a model that needs it.
        watched = so_far is not False and any(self._gives_probabilities.values())
        with softmax if watched else nullcontext():
            outputs = Outputs.of(self._model(*args, **kwargs))
        # One batch of other values settles it.
        if so_far is False or self._axis is None or outputs.main is None:
            return outputs
        if outputs.main is softmax.output:
            # Better than the logarithm, which has no gradient once a probability underflows.
            main = softmax.input
        else:
            main = self._undone(outputs.main)
            self._gives_probabilities[training] = main is not outputs.main
        return Outputs(main, tuple(map(self._undone, outputs.auxiliary)), outputs.loss)

    def _undone(self, output: torch.Tensor) -> torch.Tensor:
        found = self._axis is not None and are_probabilities(output, self._axis)
        return output.float().clamp(min=_SMALLEST_PROBABILITY).log() if found else output


def are_probabilities(outputs: torch.Tensor, axis: int) -> bool:
    """Whether no value is negative and each example's add up to one. A NaN counts for neither."""
    if outputs.ndim <= axis or outputs.shape[axis] < 2 or not outputs.is_floating_point():
        return False
    # Under autocast, even float32 outputs may have been rounded to bfloat16 on the way.
    dtype = torch.bfloat16 if torch.is_autocast_enabled(outputs.device.type) else outputs.dtype
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    errors = (outputs.detach().float().sum(axis) - 1).abs()
    return not ((outputs < 0).any() or (errors > tolerance).any())
