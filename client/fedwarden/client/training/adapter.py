"""Moving a model's state between a torch module and a checkpoint."""

import logging

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import nn

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.layout import COUNTER_UNIT, Layout, Slot
from fedwarden.client.training import extra_state
from fedwarden.client.training.frozen import Frozen
from fedwarden.client.training.state import State, as_bytes, storable
from fedwarden.common.errors import SetupError

log = logging.getLogger("fedwarden")
_DITHER = 2.0**-24  # Half of float32's last digit.


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def local_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(checkpoint.local) if checkpoint.local else {}


def state_dict(
    checkpoint: Checkpoint, local: dict[str, torch.Tensor] | None = None
) -> dict[str, torch.Tensor]:
    """A checkpoint under the model's own names and dtypes, less its frozen tensors.

    Tensors may share its memory. A caller that has read its `local_tensors` may pass them.
    """
    state, layout, offset = dict[str, torch.Tensor](), checkpoint.layout, 0
    for slot in layout.of_kind("fixed", "counter"):
        tensor = torch.empty(slot.shape, dtype=getattr(torch, slot.dtype))
        raw = tensor.view(-1).view(torch.uint8)
        raw.copy_(torch.from_numpy(checkpoint.fixed[offset : offset + len(raw)]))
        state |= dict.fromkeys(slot.names, tensor)
        offset += len(raw)
    for slot, span in layout.tensors:
        tensor = torch.from_numpy(checkpoint.values[span])
        if slot.kind == "counter":
            tensor = state[slot.names[0]].flatten().long() + (tensor / COUNTER_UNIT).long()
        elif slot.dtype.startswith("complex"):
            tensor = torch.complex(tensor[0::2], tensor[1::2])
        state |= dict.fromkeys(slot.names, tensor.view(slot.shape).to(getattr(torch, slot.dtype)))
    local = local or local_tensors(checkpoint)
    for slot in layout.of_kind("local") if local else ():
        state |= dict.fromkeys(slot.names, local[slot.names[0]])
    return state


class ModelAdapter:
    """A user's module, into which checkpoints are loaded in turn.

    Attributes:
        layout: The federation's, once this client has seen one of its models.
    """

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self.state, self.layout, self._own = model, State(model), layout, layout
        items = self.state.items()  # Start-up reports the extra state that is unstored already.
        self._warned = set(extra_state.unstored(items, extra_state.pack(items)))
        self.start_here()

    def start_here(self) -> None:
        """Take the module's frozen and local tensors, as they now are, for its starting ones."""
        self.frozen, self._first_local = Frozen(self._tensors("frozen")), self.local_state()

    def snapshot(self) -> Checkpoint:
        """The module's present state, with no record of earlier rounds."""
        state, layout = self._named(), self.layout
        values = np.zeros(sum(layout.sizes), np.float32)
        for slot, span in layout.tensors:
            if slot.kind != "counter":
                # Not `numpy`, after which an observer could not resize its buffer.
                torch.from_numpy(values[span]).copy_(_flat(state[slot.names[0]]))
        fixed = (
            as_bytes(state[slot.names[0]].clone()) for slot in layout.of_kind("fixed", "counter")
        )
        raw = np.frombuffer(b"".join(fixed), np.uint8).copy()
        return Checkpoint(
            layout,
            values,
            raw,
            np.empty((0, 0)),
            frozen=self.frozen.digest,
            local=self.local_state(),
        )

    def local_state(self) -> bytes:
        """The tensors and the extra state that stay at this site, as they now are."""
        items = self.state.items()
        local = self._tensors("local") | extra_state.pack(items)
        for name, note in extra_state.unstored(items, local).items():
            if name not in self._warned:
                self._warned.add(name)
                log.warning("%s", note)
        return safetensors.torch.save(storable(local), {"fedwarden.format": "1"}) if local else b""

    def adopt(self, layout: Layout) -> None:
        """Refuse a model of other tensors. The federation's layer order and head prevail."""
        if layout.digest == self.layout.digest:
            return
        if difference := self._own.difference(layout, self.state.plain):
            raise SetupError(
                f"this client's model differs from the federation's: {difference}. Use the same "
                "model as the others."
            )
        self.layout = layout
        self.frozen = Frozen(self._tensors("frozen"))

    def load(self, checkpoint: Checkpoint) -> None:
        self.adopt(checkpoint.layout)
        if self._first_local and not checkpoint.local:
            checkpoint = checkpoint.with_local(self._first_local)
        local = local_tensors(checkpoint)
        self.state.assign(state_dict(checkpoint, local))
        self.state.assign_extra(local)

    def change_since(self, checkpoint: Checkpoint) -> NDArray[np.float32]:
        """What training has done to the module since `checkpoint` was loaded.

        Raises:
            SetupError: It has done what no average can follow.
        """
        layout, update = self.layout, np.zeros_like(checkpoint.values)
        now, then, remainders = self._named(), state_dict(checkpoint), []
        self._check(now, then)
        for slot, span in layout.tensors:
            after, before = _flat(now[slot.names[0]]).cpu(), _flat(then[slot.names[0]])
            if slot.kind == "parameter":
                # Against the value as loaded, so that a narrow dtype's rounding is not a change.
                wide = torch.promote_types(before.dtype, torch.float32)
                update[span] = (after.to(wide) - before.to(wide)).numpy()
                continue
            change = _buffer_change(slot, after, before, checkpoint.values[span])
            with np.errstate(over="ignore", invalid="ignore"):
                update[span] = change
                remainders += [change - update[span]] if slot.refined else []
        if remainders:
            update[layout.digits[0]] = np.concatenate(remainders)
        return update

    def _check(self, now: dict[str, torch.Tensor], then: dict[str, torch.Tensor]) -> None:
        for slot in self.layout.of_kind("parameter", "buffer", "variance", "counter", "fixed"):
            name = slot.names[0]
            if name not in now or now[name].shape != slot.shape:
                became = f"made it {list(now[name].shape)}" if name in now else "removed it"
                raise SetupError(
                    f"{name} has the shape {list(slot.shape)}, and training {became}. Give it its "
                    "final shape in make_task, or name it in the task's `local`."
                )
            fixed = slot.kind == "fixed" and name not in self._warned
            if fixed and not torch.equal(now[name].cpu(), then[name]):
                self._warned.add(name)
                log.warning(
                    "training changes %s, which this run resets in every round. To keep the "
                    "changes, name it in the task's `local` and start a new run.",
                    name,
                )
        if added := now.keys() - {name for slot in self._all_slots for name in slot.names}:
            raise SetupError(f"training added {min(added)} to the model. Add it in make_task.")
        if changed := self.frozen.changed(now):
            raise SetupError(
                f"training changed {changed}, which is frozen and so is never sent. Leave its "
                "requires_grad on in make_task, and turn that off inside your loop."
            )

    @property
    def _all_slots(self) -> tuple[Slot, ...]:
        return (*self._own.slots, *self.layout.slots)

    def _named(self) -> dict[str, torch.Tensor]:
        """The module's tensors. A stored layout may name them with a wrapper's prefix."""
        tensors, plain = self.state.tensors(), self.state.plain
        names = (slot.names[0] for slot in self.layout.slots)
        return tensors | {name: tensors[plain(name)] for name in names if plain(name) in tensors}

    def _tensors(self, kind: str) -> dict[str, torch.Tensor]:
        slots = self.layout.of_kind(kind)
        tensors = self._named() if slots else {}
        return {slot.names[0]: tensors[slot.names[0]] for slot in slots}


def _buffer_change(
    slot: Slot, after: torch.Tensor, loaded: torch.Tensor, stored: NDArray[np.float32]
) -> NDArray[np.float64]:
    """In float64, since a variance can fall from 1 to a billionth in one round."""
    if slot.kind == "counter":
        return ((after.long() - loaded.long()).double() * COUNTER_UNIT).numpy()
    # An exact sum of float32 values would show the last digits of each, so noise covers those.
    dither = 1 + _DITHER * (torch.rand(len(after), dtype=torch.float64) - 0.5)
    change = after.double() * dither - torch.from_numpy(stored)
    return change.where(after != loaded, 0).numpy()  # An attention mask may hold -inf for good.
