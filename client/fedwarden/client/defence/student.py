"""Distilling a suspect model into its own starting weights, on one site's inputs.

The student learns what the suspect does on those inputs, natural shortcuts included. A backdoor
does nothing on them, so it is left behind.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training import batches
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.client.training.wrappers import differentiable

STEPS, BATCH = 300, 32
# Adam's step for each tensor, as a share of how far training has moved its values. So no constant
# depends on the model's scale, and pretrained weights are not thrown away.
RATE, WARM_UP_STEPS, BETAS = 0.1, 10, (0.9, 0.99)

Call = Callable[[], torch.Tensor | None]  # Runs the module on some inputs.
Weights = Mapping[nn.Parameter, torch.Tensor]


@dataclass(frozen=True)
class Lesson:
    """One step's inputs.

    Attributes:
        stamped: The first few again, with a trigger that must not change their outputs.
        error: From the student's outputs and the suspect's, if not their squared difference.
    """

    plain: Call
    stamped: Call | None = None
    error: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None


class _Caller(nn.Module):
    """Makes a call with other values in some of a module's parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # A module that is registered twice must be swapped once, and a tied weight in each place.
        self._places = {
            f"{prefix}.{name}": parameter
            for prefix, module in model.named_modules(prefix="model")
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        }

    def forward(self, call: Call) -> torch.Tensor | None:
        return call()

    def using(self, weights: Weights, call: Call) -> Any:
        swapped = {name: weights[p] for name, p in self._places.items() if p in weights}
        return torch.func.functional_call(self, swapped, call, tie_weights=False)


def distil(
    adapter: ModelAdapter,
    suspect: Checkpoint,
    start: Checkpoint,
    lessons: Iterable[Lesson],
    steps: int = STEPS,
    *,
    hints: bool,
    rate: float = RATE,
) -> None:
    """Leave the student in the module. It keeps the suspect's buffers and local tensors.

    Args:
        hints: Match every layer's outputs, as FitNets do, and not only the last. A deep model
            needs that to learn from so few inputs. More of a backdoor can come with it.
    """
    caller = _Caller(adapter.model).eval()
    tensors = adapter.state.tensors()
    local = {tensors[slot.names[0]] for slot in adapter.layout.of_kind("local")}
    adapter.load(start)
    first = {p: _wide(p) for p in caller.parameters() if p.requires_grad and p not in local}
    adapter.load(suspect)
    units = {p: (_wide(p) - first[p]).abs().square().mean().sqrt() for p in first}
    moves = {p: first[p].new_zeros(p.shape).requires_grad_() for p in first}
    real = not any(map(torch.is_complex, first))
    optimiser = torch.optim.Adam(moves.values(), rate, BETAS, fused=real)

    def weights() -> Weights:
        return {p: first[p].addcmul(units[p], moves[p]).to(p.dtype) for p in first}

    with ExitStack() as stack:
        stack.enter_context(adapter.state.restored())
        stack.enter_context(differentiable(adapter.model))
        seen: list[torch.Tensor] = []
        for layer in adapter.model.modules() if hints else ():
            if any(p.requires_grad for p in layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_hook(partial(_note, seen)))
        for step, lesson in zip(range(steps), lessons, strict=False):
            factor = min(1, (step + 1) / WARM_UP_STEPS, 2 * (1 - step / steps))
            optimiser.param_groups[0]["lr"] = rate * factor
            student = partial(caller.using, weights())
            optimiser.zero_grad()
            _loss(lesson, student, seen).backward()
            for move in moves.values():  # An embedding's may be sparse.
                move.grad = None if move.grad is None else move.grad.to_dense().contiguous()
            optimiser.step()
    with torch.no_grad():
        for parameter, value in weights().items():
            parameter.copy_(value)


def remembered(model: nn.Module) -> Callable[[Call], Any]:
    """What makes a call with the weights that the module has now, whichever it has by then."""
    weights = {p: p.detach().clone() for p in model.parameters() if p.requires_grad}
    return partial(_Caller(model).using, weights)


def mixed(inputs: torch.Tensor) -> torch.Tensor:
    """Each input, moved up to half of the way to another. A few then stand for many."""
    shares = torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device) / 2
    return torch.lerp(inputs.float(), inputs.float().roll(1, 0), shares)


def _loss(lesson: Lesson, student: Callable[[Any], Any], seen: list[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        wanted, wanted_inside = lesson.plain(), _taken(seen)
    output, inside = student(lesson.plain), _taken(seen)
    pairs = [(a, b) for a, b in zip(inside, wanted_inside, strict=False) if a.shape == b.shape]
    losses = [_error(*pair) / len(pairs) for pair in pairs]
    if wanted is not None:
        error = lesson.error or _error
        losses.append(error(output, wanted))
        if lesson.stamped:
            output = student(lesson.stamped)
            losses.append(error(output, wanted[: len(output)]))
            seen.clear()
    return torch.stack(losses).sum()


def _error(output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    wanted = wanted.float()
    return nn.functional.mse_loss(output.float(), wanted) / (wanted.var(correction=0) + 1e-12)


def _note(seen: list[torch.Tensor], _layer: nn.Module, _inputs: Any, output: Any) -> None:
    seen.extend([tensor for tensor in batches.tensors(output) if tensor.is_floating_point()][:1])


def _taken(seen: list[torch.Tensor]) -> list[torch.Tensor]:
    taken, seen[:] = list(seen), []
    return taken


def _wide(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
