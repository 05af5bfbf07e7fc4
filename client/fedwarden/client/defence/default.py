"""The default profile: the step scan, the transfer audit and the splice search."""

from collections.abc import Sequence

from fedwarden.client.checkpoint import Checkpoint
from fedwarden.client.defence import splice_search, step_scan, transfer_audit
from fedwarden.client.defence.detector import Bench
from fedwarden.client.findings import CurvePoint, Finding
from fedwarden.client.ports import Reference
from fedwarden.common.settings import Defence


class DefaultDetector:
    def __init__(self, settings: Defence) -> None:
        self._settings = settings

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        return step_scan.scan(after, self._settings.step_ratio)

    def audit(
        self,
        bench: Bench,
        model: Checkpoint,
        references: Sequence[Reference],
        accused: Sequence[int] = (),
    ) -> Finding:
        return transfer_audit.audit(bench, model, references, self._settings, accused)

    def splices(
        self, bench: Bench, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> list[CurvePoint]:
        bench.binding.load(model)
        with bench.probe.fast():
            return splice_search.search(bench, model, references, finding.triggers)
