"""Writing a certified model for use in plain PyTorch."""

import io
import logging
from pathlib import Path

import safetensors.torch
import torch

from fedwarden.client.protocol.store import ClientStore
from fedwarden.client.training import extra_state, frozen
from fedwarden.client.training.adapter import local_tensors, state_dict
from fedwarden.client.training.state import storable
from fedwarden.common.errors import HaltedError, SetupError
from fedwarden.common.ledger import wording
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.retention import CertifiedModel
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.common.storage.files import write_private

log = logging.getLogger("fedwarden")
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"  # As peft names them.
TORCH_SUFFIXES = ".pt", ".pth"


def export(
    kit: Kit, path: Path, round_number: int | None = None, *, trained_only: bool = False
) -> CertifiedModel:
    """Write the run's model, or that of one round, under its `state_dict` names and dtypes.

    The file is safetensors, unless its name is one for `torch.load`.

    Args:
        trained_only: Leave out the frozen tensors. For a peft model, write an adapter.

    Raises:
        SetupError, HaltedError: There is no such trained model. The starting model is never one.
    """
    history = kit.chain().history
    if not history.start:
        raise SetupError(f"{kit.path} holds no certified model yet; run `fedwarden client` first")
    model = _result(history) if round_number is None else _of_round(history, round_number)
    checkpoint = ClientStore(BlobStore(kit.state), history).model(model.digest)
    local = local_tensors(checkpoint)
    state = state_dict(checkpoint, local)
    checks = wording.checks(history.charter, unauditable=history.unauditable)
    if checkpoint.frozen and not trained_only:
        stored = frozen.read(kit.state, checkpoint.frozen)
        for slot in checkpoint.layout.of_kind("frozen"):
            state |= dict.fromkeys(slot.names, stored[slot.names[0]])
    elif checkpoint.frozen and (adapter := frozen.read_adapter(kit.state, checkpoint.frozen)):
        # peft also loads what trained outside the adapter, such as a norm, under its own name.
        keys = {name: key for key, name in adapter["names"].items()}
        fixed = {name for slot in checkpoint.layout.of_kind("fixed") for name in slot.names}
        state = {keys.get(n, n): value for n, value in state.items() if n in keys or n not in fixed}
        if path.name == ADAPTER:
            write_private(path.with_name(ADAPTER_CONFIG), adapter["config"].encode())
    metadata = {
        "format": "pt",
        "fedwarden.federation": kit.charter.federation,
        "fedwarden.round": str(model.round),
        "fedwarden.digest": model.digest.hex(),
        "fedwarden.audited": str(model.audited).lower(),
        "fedwarden.checks": checks,
    }
    if history.charter.images.model:
        metadata["fedwarden.images"] = history.charter.images.model_dump_json()
    extra = extra_state.unpack(local)
    if path.suffix in TORCH_SUFFIXES:
        torch.save(storable(state) | extra, file := io.BytesIO())
        write_private(path, file.getvalue())
    else:
        write_private(path, safetensors.torch.save(storable(state), metadata))
        if extra:
            log.warning("safetensors cannot hold %s; export to *.pt to have it", ", ".join(extra))
    caveat = wording.caveat(history, model)
    log.log(logging.INFO if history.audits else logging.WARNING, "%s", checks)
    if caveat and caveat not in checks:
        log.warning("%s", caveat)
    if checkpoint.layout.of_kind("local") and not checkpoint.local:
        log.warning("this site has not trained yet, so the file lacks its local tensors")
    return model


def _result(history: History) -> CertifiedModel:
    # While a backdoor is being dealt with, the models just before it may hold it too.
    tainted = history.incident and history.incident.labels
    model = history.lineage.last_audited if tainted else history.model
    audits = [incident for incident in history.incidents if incident.suspect.digest == model.digest]
    if not model.audited and audits and audits[-1].contested:
        raise SetupError(
            f"nothing was written: {', '.join(audits[-1].objectors)} voted against the model of "
            f"round {model.round}, and no more members called it clean. {_choices(history)}"
        )
    if model.round and history.moved:
        return model
    kept = f". {_choices(history)}" if _trained(history) else ""
    if reason := wording.halt_reason(history):
        raise HaltedError(f"nothing was written, since the run halted untrained: {reason}{kept}")
    raise SetupError(
        "nothing was written: no trained model has passed the checks yet. Let the run go on with "
        f"`fedwarden client`{kept}"
    )


def _of_round(history: History, round_number: int) -> CertifiedModel:
    if not (model := _trained(history).get(round_number)):
        raise SetupError(f"no trained model of round {round_number} is kept. {_choices(history)}")
    return model


def _trained(history: History) -> dict[int, CertifiedModel]:
    """The trained models by round. One that the run built on comes before one set aside."""
    models = [*history.lineage.set_aside, *history.lineage.models]
    return {model.round: model for model in models if model.round and history.moved}


def _choices(history: History) -> str:
    rounds = ", ".join(map(str, sorted(_trained(history))))
    return f"With --round, you can have the model of round {rounds}." if rounds else "None is."
