"""A module's tensors under their plain names, and copies of a module to try things on."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fedwarden.client.training import extra_state
from fedwarden.client.training.wrappers import plain_name
from fedwarden.common.errors import SetupError

EXTRA_STATE = "_extra_state"


class State:
    """A live module's `state_dict`, as it would be named with no wrapper."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._names: dict[str, str] = {}

    def plain(self, key: str) -> str:
        if key not in self._names:
            self._names[key] = plain_name(self.model, key)
        return self._names[key]

    def items(self) -> dict[str, Any]:
        return {self.plain(k): value for k, value in self.model.state_dict(keep_vars=True).items()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Extra state that is no tensor is left out."""
        tensors = {name: value for name, value in self.items().items() if torch.is_tensor(value)}
        for name, tensor in tensors.items():
            if (
                nn.parameter.is_lazy(tensor)
                or tensor.layout != torch.strided
                or tensor.is_quantized
            ):
                raise SetupError(f"{name} is lazy, sparse or quantised; use a plain dense tensor")
        return tensors

    @torch.no_grad()
    def assign(self, values: Mapping[str, torch.Tensor]) -> None:
        """Set some of the tensors, whatever a loop or a forward pass has since done to them."""
        own = self.model.state_dict(keep_vars=True)
        if any(torch.is_tensor(value) and value.is_inference() for value in own.values()):
            self.model._apply(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
            own = self.model.state_dict(keep_vars=True)
        keys = {self.plain(key): key for key in own}
        for name, value in values.items():
            key = keys[self.plain(name)]
            owner, _, attribute = key.rpartition(".")
            if attribute == EXTRA_STATE:  # The module may hand out a copy, so it must take one too.
                self.model.get_submodule(owner).set_extra_state(
                    value.to(own[key].device, copy=True)
                )
            elif own[key].shape == value.shape:
                own[key].copy_(value)
            else:
                own[key].data = value.to(own[key], copy=True)

    def assign_extra(self, packed: Mapping[str, torch.Tensor]) -> None:
        values = extra_state.unpack(packed, None if torch.cuda.is_available() else "cpu")
        for key in self.model.state_dict(keep_vars=True) if values else ():
            if (name := self.plain(key)) in values:
                self.model.get_submodule(key.rpartition(".")[0]).set_extra_state(values[name])

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo what running the model does to its modes, and to buffers such as observers.

        Those follow the inputs even in evaluation, and would put a site's data in its model.
        """
        modes = {module: module.training for module in self.model.modules()}
        items = self.items()
        extra = extra_state.pack(items)
        before = {
            name: value.detach().clone()
            for name, value in items.items()
            if torch.is_tensor(value) and not isinstance(value, nn.Parameter)
            if not nn.parameter.is_lazy(value)
        }
        try:
            yield
        finally:
            self.assign(before)
            self.assign_extra(extra)
            for module, training in modes.items():
                module.training = training


def scratch_copy(model: nn.Module) -> nn.Module | None:
    """A copy that shares only the frozen parameters; None for a model that cannot be copied."""
    shared: dict[int, Any] = {id(p): p for p in model.parameters() if not p.requires_grad}
    try:
        return copy.deepcopy(model, shared)
    except Exception:  # It holds a lock, a file, or a tensor that was computed from others.
        return None


def as_bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return (flat.view(torch.uint8) if len(flat) else torch.empty(0, dtype=torch.uint8)).numpy().data


def storable(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As safetensors takes them: none shares memory, and none is a complex128."""
    return {
        name: tensor.detach().to(
            "cpu",
            torch.complex64 if tensor.is_complex() else tensor.dtype,
            copy=True,
            memory_format=torch.contiguous_format,
        )
        for name, tensor in tensors.items()
    }
