"""Finding a module's layers, from input to output, and its head."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn

from fedwarden.client.model.layout import Layout, Slot
from fedwarden.client.training.adapter import state_tensors
from fedwarden.common.errors import SetupError

MAX_VALUES = 1_000_000_000


@torch.no_grad()
def call_order(model: nn.Module, inputs: torch.Tensor) -> list[str]:
    """The names of the modules that the model calls in evaluation mode, in order."""
    called: dict[str, None] = {}

    def hook(name: str) -> Callable[..., None]:
        return lambda *_: called.setdefault(name)

    with ExitStack() as undo:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(hook(name)))
        model.eval()(inputs)
    return list(called)


def infer_layout(
    model: nn.Module,
    called: Sequence[str] = (),
    labels: int | None = None,
    *,
    head: str | None = None,
    layers: Sequence[str] | None = None,
) -> Layout:
    """Lay out `model`, finding its layers and head from the order in which it is `called`."""
    state = state_tensors(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in [*(layers or ()), head] if name and name not in modules]:
        raise SetupError(f"the task names the module {unknown[0]!r}, which the model lacks")
    groups: dict[object, list[str]] = {}
    for name, tensor in state.items():
        tied = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else name
        groups.setdefault(tied, []).append(name)
    tensors = {names[0]: state[names[0]] for names in groups.values()}
    layer_of = _stated_layers(tensors, layers) if layers else _found_layers(tensors, called)
    slots = [
        Slot(
            names=tuple(names),
            shape=tuple(state[names[0]].shape),
            dtype=str(state[names[0]].dtype).removeprefix("torch."),
            kind=_kind(names[0], state[names[0]]),
            layer=layer_of[names[0]],
        )
        for names in groups.values()
    ]
    heads = [
        slot
        for slot in slots
        if slot.kind == "parameter" and len(slot.shape) > 1 and slot.shape[0] == labels
        if head is None or _owner(slot.names[0]) == head
    ]
    if head is not None and not heads:
        raise SetupError(f"the head {head!r} has no weight with one row for each label")
    layout = (
        Layout(
            slots=tuple(sorted(slots, key=lambda slot: slot.names)),
            head=max(reversed(heads), key=lambda slot: slot.layer).names[0] if heads else None,
        )
        if slots
        else None
    )
    if not layout or not 0 < sum(layout.sizes) <= MAX_VALUES:
        raise SetupError(f"the model must have between 1 and {MAX_VALUES:,} floating-point values")
    return layout


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _kind(name: str, tensor: torch.Tensor) -> str:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return "fixed"
    if isinstance(tensor, nn.Parameter):
        return "parameter"
    return "variance" if name.endswith("running_var") else "buffer"


def _found_layers(tensors: dict[str, torch.Tensor], called: Sequence[str]) -> dict[str, int]:
    """Each module with a weight matrix begins a layer; normalisation joins the one before it."""
    position = {name: index for index, name in enumerate(called)}

    def rank(module: str) -> int:  # A module that is never called goes with its parent.
        return position.get(module, 0) if module in position or not module else rank(_owner(module))

    owners = sorted(dict.fromkeys(map(_owner, tensors)), key=rank)
    weighted = {_owner(n) for n, t in tensors.items() if isinstance(t, nn.Parameter) and t.ndim > 1}
    layers, count = {}, 0
    for owner in owners:
        count += owner in weighted
        layers[owner] = max(count - 1, 0)
    return {name: layers[_owner(name)] for name in tensors}


def _stated_layers(tensors: dict[str, torch.Tensor], layers: Sequence[str]) -> dict[str, int]:
    found = {n: [i for i, layer in enumerate(layers) if n.startswith(f"{layer}.")] for n in tensors}
    if left_out := [name for name, indices in found.items() if not indices]:
        raise SetupError(f"the task's layers leave out {left_out[0]}; list every module")
    return {name: indices[-1] for name, indices in found.items()}
