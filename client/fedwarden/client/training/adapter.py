"""Moving a model's state between a torch module and a checkpoint."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.layout import Layout, Slot
from fedwarden.common.errors import SetupError

MAX_VALUES = 1_000_000_000


def call_order(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """The names of the modules that `run` calls, in order."""
    called: dict[str, None] = {}

    def hook(name: str) -> Callable[..., None]:
        return lambda *_: called.setdefault(name)

    hooks = [
        module.register_forward_pre_hook(hook(name))
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    ]
    try:
        run()
    finally:
        for handle in hooks:
            handle.remove()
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
    state = _state(model)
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


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's own tensors. Extra state that is no tensor stays at the site."""
    state = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise SetupError(f"{name} is lazy, sparse or quantised; use a plain dense tensor")
    return tensors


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


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def state_dict(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """A checkpoint under the model's own names and dtypes. Tensors may share its memory."""
    state, layout = dict[str, torch.Tensor](), checkpoint.layout
    for slot, span in layout.averaged:
        tensor = torch.from_numpy(checkpoint.values[span])
        if slot.dtype.startswith("complex"):
            tensor = torch.complex(tensor[0::2], tensor[1::2])
        state |= dict.fromkeys(slot.names, tensor.view(slot.shape).to(getattr(torch, slot.dtype)))
    offset = 0
    for slot in (slot for slot in layout.slots if slot.kind == "fixed"):
        tensor = torch.empty(slot.shape, dtype=getattr(torch, slot.dtype))
        raw = tensor.view(-1).view(torch.uint8)
        raw.copy_(torch.from_numpy(checkpoint.fixed[offset : offset + len(raw)]))
        state |= dict.fromkeys(slot.names, tensor)
        offset += len(raw)
    return state


class ModelAdapter:
    """A user's module, into which checkpoints are loaded in turn."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self.layout = model, layout

    def snapshot(self) -> Checkpoint:
        """The module's present state, with no history of steps."""
        state = _state(self.model)
        values = [_flat(state[slot.names[0]]).float().cpu() for slot, _ in self.layout.averaged]
        fixed = [
            _flat(state[slot.names[0]]).cpu().numpy().tobytes()
            for slot in self.layout.slots
            if slot.kind == "fixed"
        ]
        raw = np.frombuffer(b"".join(fixed), np.uint8).copy()
        return Checkpoint(self.layout, torch.cat(values).numpy(), raw, np.empty((0, 0)))

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.layout.digest != self.layout.digest:
            raise SetupError(
                "this client's model differs from the federation's: "
                f"{self.layout.difference(checkpoint.layout)}. Use the same model as the others."
            )

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> None:
        self.check(checkpoint)
        own = _state(self.model)
        for name, tensor in state_dict(checkpoint).items():
            own[name].copy_(tensor)

    def change_since(self, checkpoint: Checkpoint) -> NDArray[np.float32]:
        """What training has done to the module since `checkpoint` was loaded."""
        update = np.empty_like(checkpoint.values)
        now, then = _state(self.model), state_dict(checkpoint)
        for slot, span in self.layout.averaged:
            name = slot.names[0]
            if name not in now or now[name].shape != slot.shape:
                raise ValueError(f"training removed or reshaped {name}")
            # Against the value as loaded, so that a narrow dtype's rounding is not a change.
            wide = torch.float64 if slot.dtype in ("float64", "complex128") else torch.float32
            after, before = _flat(now[name]).to("cpu", wide), _flat(then[name]).to(wide)
            change = after - before
            if slot.kind == "buffer":  # An attention mask may hold -inf for good.
                change[after == before] = 0
            update[span] = change.numpy()
        return update
