"""Moving a model's state between a torch module and a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.layout import Layout
from fedwarden.common.errors import SetupError


def state_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's own tensors. Extra state that is no tensor stays at the site."""
    state = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise SetupError(f"{name} is lazy, sparse or quantised; use a plain dense tensor")
    return tensors


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    """Undo what running the model does to buffers such as quantisation observers.

    Those follow the inputs even in evaluation, and would put a site's data in its starting model.
    """
    before = {n: b.clone() for n, b in model.named_buffers() if not nn.parameter.is_lazy(b)}
    try:
        yield
    finally:
        for name, buffer in model.named_buffers():
            old = before.get(name, buffer).to(buffer.device)
            if buffer.shape == old.shape and not torch.equal(buffer, old):
                buffer.detach().copy_(old)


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
        """The module's present state, with no record of earlier rounds."""
        state = state_tensors(self.model)
        values = [_flat(state[slot.names[0]]).float().cpu() for slot, _ in self.layout.averaged]
        fixed = [
            _flat(state[slot.names[0]]).cpu().numpy().tobytes()
            for slot in self.layout.slots
            if slot.kind == "fixed"
        ]
        raw = np.frombuffer(b"".join(fixed), np.uint8).copy()
        return Checkpoint(self.layout, torch.cat(values).numpy(), raw, np.empty((0, 0)))

    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse a model of other tensors. The federation's layer order and head prevail."""
        if checkpoint.layout.digest == self.layout.digest:
            return
        if difference := self.layout.difference(checkpoint.layout):
            raise SetupError(
                f"this client's model differs from the federation's: {difference}. Use the same "
                "model as the others."
            )
        self.layout = checkpoint.layout

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> None:
        self.check(checkpoint)
        own = state_tensors(self.model)
        for name, tensor in state_dict(checkpoint).items():
            own[name].copy_(tensor)

    def change_since(self, checkpoint: Checkpoint) -> NDArray[np.float32]:
        """What training has done to the module since `checkpoint` was loaded."""
        update = np.empty_like(checkpoint.values)
        now, then = state_tensors(self.model), state_dict(checkpoint)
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
