"""The offline check of a kit's ledger and stored models."""

from fedwarden.client.shelf import Shelf, model_name
from fedwarden.common import storage
from fedwarden.common.kit import Kit
from fedwarden.common.ledger.history import History, Step


def verify_kit(kit: Kit) -> tuple[History, int]:
    """Return the verified history, and how many stored models were checked against it.

    Raises:
        StorageError: The ledger or a model has been changed.
    """
    history = kit.chain().history
    shelf = Shelf(storage.Vault(kit.state), history)
    held = [digest for digest in history.needed if model_name(digest) in shelf.vault]
    if kit.label.role == "client" and history.step is Step.FINISHED:
        held = list(dict.fromkeys([history.model.digest, *held]))
    for digest in held:
        shelf.model(digest)
    return history, len(held)
