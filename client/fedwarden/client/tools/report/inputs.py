"""A few of a site's own inputs, for a report that shows the triggers on them."""

import numpy as np
import torch

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.training import loading
from fedwarden.client.training.preparation import prepare
from fedwarden.common.errors import UnknownTaskError

SHOWN_INPUTS = 6


def shown_inputs(make_task: loading.MakeTask, name: str) -> np.ndarray | None:
    """None for a task that the audit cannot examine, and that so has no triggers."""
    try:
        context = AuditContext(prepare(loading.build(make_task, name, seed=0), torch.device("cpu")))
    except UnknownTaskError:
        return None
    return context.judging.inputs[:SHOWN_INPUTS].float().numpy()
