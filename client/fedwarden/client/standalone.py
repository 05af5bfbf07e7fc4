"""`fedwarden audit`: one site's audit of a saved model, with no federation."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from fedwarden.client import loading
from fedwarden.client.binding import Binding
from fedwarden.client.checkpoint import Checkpoint
from fedwarden.client.findings import Finding
from fedwarden.client.learner import detector, inspect, seeded
from fedwarden.client.ports import Reference
from fedwarden.common.errors import SetupError
from fedwarden.common.settings import Defence


def audit(
    make_task: loading.MakeTask,
    name: str,
    model: Path,
    references: Sequence[Path],
    defence: Defence,
    device: torch.device,
) -> Finding:
    """Audit `model` on the task's data. `references` are earlier, trusted models, newest first."""
    if not defence.audits:
        raise SetupError("choose the default or the paper profile")
    binding, bench = inspect(loading.build(make_task, name, seed=0), defence, device)
    assert bench
    suspect = _read(model, binding)
    earlier = [
        Reference(len(references) - index, _read(path, binding), audited=True)
        for index, path in enumerate(references)
    ]
    with seeded(device, suspect.digest):
        return detector(defence).audit(bench, suspect, earlier)


def _read(path: Path, binding: Binding) -> Checkpoint:
    try:
        binding.model.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise SetupError(
            f"cannot read {path}: {error}. A suspect file is never unpickled; save the state_dict "
            "with safetensors.torch.save_file."
        ) from None
    except RuntimeError as error:
        raise SetupError(f"{path} does not fit the task's model: {error}") from None
    return binding.snapshot()
