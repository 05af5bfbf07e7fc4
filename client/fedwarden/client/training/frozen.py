"""Frozen tensors. They never travel: sites agree on their digest, and each kit stores them once."""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fedwarden.client.training.state import State, as_bytes, storable
from fedwarden.client.training.wrappers import unwrapped
from fedwarden.common.errors import StorageError
from fedwarden.common.storage.files import write_private

FORMAT = "1"
PROBES = 64  # Values of each tensor that are compared after every round.
Tensors = Mapping[str, torch.Tensor]


def _hash(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(as_bytes(tensor)).digest()


def _digest(hashes: Mapping[str, bytes]) -> bytes:
    listed = b"".join(f"{name}\0".encode() + hashes[name] for name in sorted(hashes))
    return hashlib.sha256(b"fedwarden frozen\0" + listed).digest() if hashes else b""


def _mark(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It changes whenever training may have changed the tensor, and costs nothing to read."""
    probes = tensor.detach().reshape(-1)[:: max(1, tensor.numel() // PROBES)]
    version = None if tensor.is_inference() else tensor._version
    return version, tensor.data_ptr(), tensor.shape, bytes(as_bytes(probes))


class Frozen:
    """The frozen tensors of a live module, as they were when this was made."""

    def __init__(self, tensors: Tensors) -> None:
        self._hashes = {name: _hash(tensor) for name, tensor in tensors.items()}
        self._marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        self.names, self.digest = list(tensors), _digest(self._hashes)

    def changed(self, tensors: Tensors) -> str | None:
        """The name of one that is no longer as it was."""
        for name in self.names:
            if name not in tensors:
                return name
            mark = _mark(tensor := tensors[name])
            if mark != self._marks[name] or tensor.grad is not None:
                if _hash(tensor) != self._hashes[name]:
                    return name
                self._marks[name] = mark
        return None


def path(state: Path, digest: bytes) -> Path:
    return state / f"frozen-{digest.hex()[:32]}.safetensors"


def store(folder: Path, frozen: Frozen, state: State) -> None:
    """Keep the frozen tensors for `export`, with what it needs to write a peft adapter."""
    tensors = state.tensors()
    metadata = {"fedwarden.format": FORMAT, "fedwarden.adapter": json.dumps(_adapter(state))}
    content = safetensors.torch.save(storable({n: tensors[n] for n in frozen.names}), metadata)
    folder.mkdir(0o700, exist_ok=True)
    write_private(path(folder, frozen.digest), content)


def read(folder: Path, digest: bytes) -> dict[str, torch.Tensor]:
    """The stored frozen tensors that have this digest."""
    with _opened(folder, digest) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _digest({name: _hash(tensor) for name, tensor in tensors.items()}) != digest:
        raise _unusable(folder, digest, "damaged")
    return tensors


def read_adapter(folder: Path, digest: bytes) -> dict[str, Any]:
    """For a peft model, the `names` that its tensors have in an adapter file, and its `config`."""
    with _opened(folder, digest) as file:
        adapter: dict[str, Any] = json.loads(file.metadata()["fedwarden.adapter"])
    return adapter


def _opened(folder: Path, digest: bytes) -> Any:
    try:
        return safetensors.safe_open(path(folder, digest), "pt")
    except (OSError, safetensors.SafetensorError) as error:
        problem = "missing" if isinstance(error, OSError) else "damaged"
        raise _unusable(folder, digest, problem) from None


def _unusable(folder: Path, digest: bytes, problem: str) -> StorageError:
    return StorageError(
        f"the frozen tensors in {path(folder, digest)} are {problem}. Copy that file from another "
        "client's kit."
    )


def _adapter(state: State) -> dict[str, Any]:
    peft, model = sys.modules.get("peft"), unwrapped(state.model)
    if not peft or not isinstance(model, peft.PeftModel):
        return {}
    own = {tensor.data_ptr(): name for name, tensor in state.tensors().items()}
    saved = peft.get_peft_model_state_dict(
        model, adapter_name=model.active_adapter, save_embedding_layers=False
    )
    config = model.peft_config[model.active_adapter].to_dict()
    return {
        "names": {key: own[t.data_ptr()] for key, t in saved.items() if t.data_ptr() in own},
        "config": json.dumps(config, default=sorted, indent=2),
    }
