"""Finding a module's layers, from input to output, and its head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase

import torch
from torch import nn

from fedwarden.client.model.layout import Layout, Slot
from fedwarden.client.training.state import State
from fedwarden.client.training.task import Task
from fedwarden.client.training.wrappers import plain_name
from fedwarden.common.errors import SetupError

MAX_VALUES = 1_000_000_000
MAX_COUNTER = 1 << 14  # A larger tensor of integers is a table or a mask, and is not sent.
MAX_REFINED = 1 << 18  # A larger buffer is sent only as precisely as parameters are.


@contextmanager
def call_order(model: nn.Module) -> Iterator[list[str]]:
    """Collects the names of the modules that the model calls, in order."""
    called: list[str] = []

    def hook(name: str) -> Callable[..., None]:
        return lambda *_: called.append(name)

    with ExitStack() as undo:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(hook(plain_name(model, name))))
        yield called


def infer_layout(task: Task, called: Sequence[str] = (), labels: int | None = None) -> Layout:
    """Lay out the model, finding its layers and head from the order in which it is `called`."""
    state = State(task.model)
    head = task.head and state.plain(task.head)
    layers = [state.plain(name) for name in task.layers or ()]
    modules = {state.plain(name) for name, _ in task.model.named_modules(remove_duplicate=False)}
    if unknown := [name for name in [*layers, head] if name and name not in modules]:
        raise SetupError(f"the task names the module {unknown[0]!r}, which the model lacks")
    tensors, groups = state.tensors(), dict[object, list[str]]()
    for name, tensor in tensors.items():
        tied = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else name
        groups.setdefault(tied, []).append(name)
    local = _local(task.local, list(tensors), state)
    kinds = {
        names[0]: "local" if local.intersection(names) else _kind(names[0], tensors[names[0]])
        for names in groups.values()
    }
    shared = {name: tensors[name] for name in kinds if kinds[name] not in ("local", "frozen")}
    layer_of = _stated_layers(shared, layers) if layers else _found_layers(shared, called)
    slots = [
        _slot(names, tensors[names[0]], kinds[names[0]], layer_of.get(names[0], 0))
        for names in groups.values()
    ]
    if not any(slot.kind == "parameter" and slot.size for slot in slots):
        raise SetupError(
            "the model has nothing to train together: it needs a parameter that is neither frozen "
            "nor local"
        )
    heads = [
        slot
        for slot in slots
        if slot.kind == "parameter" and len(slot.shape) > 1 and slot.shape[0] == labels
        if head is None or _owner(slot.names[0]) == head
    ]
    if head is not None and not heads:
        raise SetupError(f"the head {head!r} has no weight with one row for each label")
    layout = Layout(
        slots=tuple(sorted(slots, key=lambda slot: slot.names)),
        head=max(reversed(heads), key=lambda slot: slot.layer).names[0] if heads else None,
    )
    if sum(layout.sizes) > MAX_VALUES:
        raise SetupError(
            f"the model trains {sum(layout.sizes):,} values, and the limit is {MAX_VALUES:,}. "
            "Freeze part of it, or train an adapter."
        )
    return layout


def _local(patterns: Sequence[str], names: Sequence[str], state: State) -> set[str]:
    """The tensors that a pattern matches, or that lie in a module which it matches."""
    found = set[str]()
    for given in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(given, str):
            raise SetupError(f"the task's local must hold names or patterns, not {given!r}")
        pattern = state.plain(given.rstrip("."))
        matches = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matches:  # Otherwise a slip of the pen would send what was meant to stay.
            raise SetupError(
                f"the task's local has {given!r}, which matches no tensor. Use a name such as "
                f"{names[-1]!r}, or a pattern such as '*{pattern.strip('*')}*'."
            )
        found.update(matches)
    return found


def _slot(names: list[str], tensor: torch.Tensor, kind: str, layer: int) -> Slot:
    if kind == "local":  # Each site may give it a shape of its own.
        return Slot(names=tuple(names), shape=(), dtype="", kind=kind, layer=layer)
    return Slot(
        names=tuple(names),
        shape=tuple(tensor.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        kind=kind,
        layer=layer,
        refined=kind in ("buffer", "variance", "counter") and 0 < tensor.numel() <= MAX_REFINED,
    )


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _kind(name: str, tensor: torch.Tensor) -> str:
    if isinstance(tensor, nn.Parameter):
        return "parameter" if tensor.requires_grad else "frozen"
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return "counter" if 0 < tensor.numel() <= MAX_COUNTER else "fixed"
    return "variance" if name.endswith("running_var") else "buffer"


def _found_layers(tensors: dict[str, torch.Tensor], called: Sequence[str]) -> dict[str, int]:
    """Each module with a weight matrix begins a layer; normalisation joins the one before it."""
    position = {name: index for index, name in enumerate(dict.fromkeys(called))}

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
