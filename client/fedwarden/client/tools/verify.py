"""The offline check of a kit's ledger and stored models."""

from fedwarden.client.protocol.store import ClientStore, model_name
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage.blobs import BlobStore


def verify_kit(kit: Kit) -> tuple[History, int]:
    """Return the verified history, and how many stored models were checked against it.

    Raises:
        StorageError: The ledger or a model has been changed.
    """
    history = kit.chain().history
    store = ClientStore(BlobStore(kit.state), history)
    kept = [*history.needed, *(model.digest for model in history.lineage.set_aside)]
    held = [digest for digest in dict.fromkeys(kept) if model_name(digest) in store.blobs]
    if kit.manifest.role == "client" and history.step is Step.FINISHED:
        held = list(dict.fromkeys([history.model.digest, *held]))
    for digest in held:
        store.model(digest)
    return history, len(held)
