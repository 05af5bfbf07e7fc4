"""Writing the certified model for use in plain PyTorch."""

import logging
from pathlib import Path

import safetensors.torch

from fedwarden.client.protocol.store import ClientStore
from fedwarden.client.training.adapter import state_dict
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger.history import CertifiedModel, Step
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage import disk
from fedwarden.common.storage.files import write_private

log = logging.getLogger("fedwarden")


def export(kit: Kit, path: Path) -> CertifiedModel:
    """Write the last certified model under its `state_dict` names and dtypes."""
    history = kit.chain().history
    if not history.marks:
        raise SetupError(f"{kit.path} holds no certified model yet; run `fedwarden client` first")
    # While a backdoor is being dealt with, the models just before it may hold it too.
    tainted = history.incident and history.incident.labels
    mark = [mark for mark in history.marks if mark.audited or not tainted][-1]
    if history.step is not Step.FINISHED:
        log.warning("the run has not finished, so this model has not had the final audit")
    elif not mark.audited:
        log.warning("the charter turns the audit off, so nobody has looked for a backdoor")
    state = state_dict(ClientStore(disk.BlobStore(kit.state), history).model(mark.digest))
    metadata = {
        "format": "pt",
        "fedwarden.federation": kit.charter.federation,
        "fedwarden.round": str(mark.round),
        "fedwarden.digest": mark.digest.hex(),
    }
    if history.charter.images.model:
        metadata["fedwarden.images"] = history.charter.images.model_dump_json()
    tensors = {name: tensor.clone() for name, tensor in state.items()}  # Tied ones share memory.
    write_private(path, safetensors.torch.save(tensors, metadata))
    return mark
