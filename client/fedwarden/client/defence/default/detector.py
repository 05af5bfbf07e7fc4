"""The default profile: the norm scan, the student audit and the splice search."""

from collections.abc import Sequence

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.default import norm_scan, splice_search, student_audit
from fedwarden.client.defence.detector import Detector
from fedwarden.client.defence.findings import CurvePoint, Finding
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.common.config.settings import Defence

RUINOUS_DROP = 0.2  # A model this much less accurate than the last is ruined, trigger or not.


class DefaultDetector(Detector):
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
        start, previous = references[-1].model, references[0].model if references[0].round else None
        finding = student_audit.audit(context, model, start, self._settings, accused, previous)
        if finding.verdict == "clean" and previous:
            before, after = (context.quality(m).accuracy for m in (previous, model))
            if before - after > RUINOUS_DROP:
                reason = f"accuracy fell from {before:.0%} to {after:.0%}"
                return finding.model_copy(update={"verdict": "ruined", "reason": reason})
        return finding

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
