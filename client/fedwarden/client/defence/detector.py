"""What every defence profile implements."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import CurvePoint, Finding
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.common.config.settings import Defence

NOT_FINITE = Finding(verdict="inconclusive", reason="the model gives NaN or infinite outputs")


class Detector(Protocol):
    """It sees models and this site's data, never a true trigger or who attacks.

    Attributes:
        needs_head: The model's last layer must have one weight row for each label.
        needs_reference: Without an earlier model it can convict one, but not clear it.
    """

    needs_head: ClassVar[bool] = False
    needs_reference: ClassVar[bool] = False

    def __init__(self, settings: Defence) -> None: ...

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        """The quick check of each round: clean or alarm, from the weights alone."""

    def audit(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        accused: Sequence[int] = (),
    ) -> Finding:
        """The search for a trigger: backdoor, clean, ruined or inconclusive."""

    def splices(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        finding: Finding,
    ) -> list[CurvePoint]:
        """The splices tried against the finding's triggers, best first."""
