"""What a detector audits with: a module to load checkpoints into, and this site's examples."""

from fedwarden.client.defence import sample
from fedwarden.client.defence.classifier import Classifier
from fedwarden.client.defence.findings import Finding
from fedwarden.client.defence.trigger_check import TriggerCheck
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training.adapter import buffers_restored
from fedwarden.client.training.classification import Classification
from fedwarden.client.training.preparation import PreparedTask
from fedwarden.common.errors import SetupError, UnknownTaskError

MIN_SAMPLE = 16
MIN_OTHER_LABELS = 4  # Examples of other labels that each half needs, to try a label's trigger on.
TOO_LITTLE_DATA = Finding(
    verdict="inconclusive",
    reason=f"this site lacks the data to judge: it needs {MIN_SAMPLE} examples or more, and "
    f"{2 * MIN_OTHER_LABELS} outside its commonest label",
)


class AuditContext:
    """A prepared task, as the audit uses it.

    Attributes:
        fitting, judging: Examples to invert triggers on, and others to try them on.

    Raises:
        SetupError: The audit cannot handle the task.
    """

    def __init__(self, prepared: PreparedTask) -> None:
        self.adapter, task, kind = prepared.adapter, prepared.task, prepared.kind
        try:
            if not isinstance(kind, Classification):
                raise prepared.problem or UnknownTaskError("it is not a classifier")
            drawn = sample.draw(prepared.sources, kind.labels, prepared.device)
            with buffers_restored(task.model):
                self.classifier = Classifier(task.model, kind, drawn, task.input_range)
        except UnknownTaskError as error:
            raise SetupError(
                f"the audit cannot handle this task: {error}. Change the task, or have the admin "
                "set defence.audit = false in the charter."
            ) from None
        self._enough = len(drawn) >= MIN_SAMPLE
        self.fitting, self.judging = sample.halves(drawn) if self._enough else (drawn, drawn)

    @property
    def examinable(self) -> list[int]:
        """The labels for which this site's data can invert and judge a trigger."""
        halves = self.fitting, self.judging
        return [
            label
            for label in range(self.classifier.labels if self._enough else 0)
            if all((half.labels != label).sum() >= MIN_OTHER_LABELS for half in halves)
        ]

    def check(self, model: Checkpoint, examples: sample.Sample | None = None) -> TriggerCheck:
        """Load `model`, to try triggers on it. By default that uses the judging half."""
        self.adapter.load(model)
        return TriggerCheck(self.classifier, examples or self.judging)
