"""`fedwarden audit`: one site's audit of a saved model, with no federation."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedwarden.client.defence.findings import Finding
from fedwarden.client.learner import detector, inspect, seeded
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training import loading
from fedwarden.common.config.settings import Defence
from fedwarden.common.errors import SetupError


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
    adapter, context = inspect(loading.build(make_task, name, seed=0), defence, device)
    assert context
    suspect = loading.read_weights(model, adapter)
    earlier = [
        Reference(len(references) - index, loading.read_weights(path, adapter), audited=True)
        for index, path in enumerate(references)
    ]
    with seeded(device, suspect.digest):
        finding = detector(defence).audit(context, suspect, earlier)
    # Comparing labels with each other can convict a model, but misses too much to clear one.
    if finding.verdict == "clean" and not earlier and defence.profile == "default":
        reason = "no label stands out, but only a --reference from earlier in the run can clear it"
        return finding.model_copy(update={"verdict": "inconclusive", "reason": reason})
    return finding
