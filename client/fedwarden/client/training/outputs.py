"""What a model returns: a tensor, a tuple with auxiliary outputs, or a dict with its own loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fedwarden.client.training import batches

MAIN_NAMES = "logits", "out", "output", "prediction", "pred"
_SQUASHING = "Sigmoid", "Hardsigmoid", "Softmax"


@dataclass(frozen=True)
class Outputs:
    """One call's results.

    Attributes:
        auxiliary: Further predictions of the same shape, as GoogLeNet gives in training.
        loss: The model's own.
    """

    main: torch.Tensor | None
    auxiliary: tuple[torch.Tensor, ...] = ()
    loss: torch.Tensor | None = None

    @classmethod
    def of(cls, returned: Any) -> Outputs:
        if isinstance(returned, torch.Tensor):
            return cls(returned)
        if isinstance(returned, list | tuple):
            parts = batches.tensors(returned)
            return cls(first := next(parts, None), _like(first, list(parts)))
        named = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
        found = {name: value for name, value in named.items() if torch.is_tensor(value)}
        loss = found.pop("loss", None)
        name = (
            next(iter(found))
            if len(found) == 1
            else next(filter(found.__contains__, MAIN_NAMES), "")
        )
        main = found.get(name)
        return cls(main, _like(main, [found[key] for key in found if "aux" in str(key)]), loss)


def _like(main: torch.Tensor | None, others: list[Any]) -> tuple[torch.Tensor, ...]:
    return () if main is None else tuple(other for other in others if other.shape == main.shape)


def is_squashed(output: torch.Tensor) -> bool:
    """Whether this output, which must have been computed with gradients, holds probabilities.

    It does if it lies between 0 and 1, and no parameter reaches it but through a sigmoid or a
    softmax. Slicing, pooling, joining or resizing may follow those.
    """
    if not output.grad_fn or ((output < 0) | (output > 1 + 1e-3)).any():
        return False
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) in seen or node.name().startswith(_SQUASHING):
            continue
        if not node.next_functions:
            return False
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions if earlier]
    return True
