"""`export --distil`: a copy of a model that this site alone has rebuilt from its own data."""

from functools import partial

from fedwarden.client.defence import rebuilding
from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.default import student_audit
from fedwarden.client.learner import TorchLearner
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training.devices import pick_device
from fedwarden.client.training.loading import MakeTask
from fedwarden.client.training.user_code import users_code
from fedwarden.common.config.settings import Defence
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import metrics
from fedwarden.common.membership.kit import Kit

# A student of the outputs alone keeps less of a backdoor. It is taken if its accuracy is within
# this of the model's or, where there is no accuracy, if its loss is within this share.
AFFORDABLE_DROP, AFFORDABLE_RISE = 0.01, 0.02


class Distiller:
    """Rebuilds a model from the starting one. No other site takes part, so no attacker does.

    Attributes:
        cost: How that changed each of this site's figures, in words.
    """

    def __init__(self, make_task: MakeTask, kit: Kit, device: str) -> None:
        self._learner, self.cost = TorchLearner(make_task, kit, pick_device(device)), ""

    def __call__(self, model: Checkpoint, start: Checkpoint) -> Checkpoint:
        with self._learner.examining(model), users_code("distilling the model"):
            student = _student(self._learner, model, start)
        self.cost = _cost(self._learner, model, student)
        return student


def _cost(learner: TorchLearner, model: Checkpoint, student: Checkpoint) -> str:
    before, after = learner.measure(model), learner.measure(student)
    changes = [
        f"{metrics.describe(name, value)} became "
        + metrics.describe(name, after[key].own[name]).removeprefix(f"{name} ")
        + (" on training data" if measured.training_data else "")
        for key, measured in before.items()
        for name, value in measured.own.items()
        if key in after and name in after[key].own
    ]
    return "; ".join(changes) or "the task has no figure to compare by"


def _student(learner: TorchLearner, model: Checkpoint, start: Checkpoint) -> Checkpoint:
    try:
        with users_code("trying the audit"):  # The charter may have turned it off.
            context = learner.context or AuditContext(learner.prepared)
    except SetupError:
        rebuilding.rebuild_any(learner.prepared, model, start)
        return learner.adapter.snapshot()
    triggers = student_audit.audit(context, model, start, Defence()).triggers
    rebuild = partial(rebuilding.rebuild, context, model, start, triggers)
    rebuild(hints=False)
    student = learner.adapter.snapshot()
    before, after = learner.quality(model), learner.quality(student)
    if before.correct:
        affordable = after.accuracy >= before.accuracy - AFFORDABLE_DROP
    else:
        affordable = after.loss <= before.loss * (1 + AFFORDABLE_RISE)
    if affordable or rebuilding.teaches_decisions(context):
        return student
    rebuild(hints=True)
    return learner.adapter.snapshot()
