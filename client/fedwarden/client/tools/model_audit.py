"""`fedwarden audit`: one site's audit of a saved model, with no federation."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedwarden.client.defence import profiles
from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import Finding
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training import loading
from fedwarden.client.training.preparation import prepare
from fedwarden.client.training.seeds import seeded
from fedwarden.client.training.user_code import users_code
from fedwarden.client.training.wrappers import plainly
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
        raise SetupError(f"choose the {' or the '.join(profiles.DETECTORS)} profile")
    prepared = prepare(loading.build(make_task, name, seed=0), device)
    try:
        context = AuditContext(prepared)
    except SetupError as error:
        raise SetupError(f"the audit cannot examine this task: {error}") from None
    detector = profiles.detector(defence, context.adapter.layout)
    earlier = [
        Reference(len(references) - index, loading.read_weights(path, context.adapter), True)
        for index, path in enumerate(references)
    ]
    suspect = loading.read_weights(model, context.adapter)  # Last, for its frozen tensors.
    with seeded(device, suspect.digest), plainly(prepared.task.model), users_code("the audit"):
        finding = detector.audit(context, suspect, earlier)
    if finding.verdict == "clean" and detector.needs_reference and not earlier:
        reason = "no label stands out, but only a --reference from earlier in the run can clear it"
        return finding.model_copy(update={"verdict": "inconclusive", "reason": reason})
    return finding
