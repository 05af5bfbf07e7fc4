"""The default profile: the norm scan, the transfer audit and the splice search."""

from collections.abc import Sequence

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.default import norm_scan, splice_search, transfer_audit
from fedwarden.client.defence.detector import Detector
from fedwarden.client.defence.findings import CurvePoint, Finding
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.common.config.settings import Defence


class DefaultDetector(Detector):
    # Comparing labels with each other can convict a model, but misses too much to clear one.
    needs_reference = True

    def __init__(self, settings: Defence) -> None:
        self._settings = settings

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        return norm_scan.scan(after, self._settings.step_ratio)

    def audit(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        accused: Sequence[int] = (),
    ) -> Finding:
        return transfer_audit.audit(context, model, references, self._settings, accused)

    def splices(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        finding: Finding,
    ) -> list[CurvePoint]:
        context.adapter.load(model)
        with context.classifier.fast():
            return splice_search.search(context, model, references, finding.triggers)
