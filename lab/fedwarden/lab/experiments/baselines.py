"""Other detectors, shown the very models that the federation scanned and audited."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedwarden.client.defence.context import TOO_LITTLE_DATA, AuditContext
from fedwarden.client.defence.findings import Finding, Score
from fedwarden.client.defence.inversion import invert
from fedwarden.client.defence.paper import PaperDetector, anomaly_index, recipe
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training.seeds import seeded
from fedwarden.common.config.settings import Defence
from fedwarden.lab.experiments.config import Baseline
from fedwarden.lab.experiments.records import Verdict
from fedwarden.lab.experiments.site import Site

NEURAL_CLEANSE_INDEX = 2  # Its authors' threshold on the anomaly index.


@dataclass(frozen=True)
class Case:
    """One audit that the federation held."""

    round: int
    model: Checkpoint
    references: Sequence[Reference]


def neural_cleanse(context: AuditContext, model: Checkpoint, settings: Baseline) -> Finding:
    """Wang et al., as MPS section 2.3 gives it: a label whose mask is a low outlier."""
    if len(context.examinable) < context.classifier.labels:
        return TOO_LITTLE_DATA
    check = context.check(model)
    with context.classifier.fast():
        triggers = invert(
            context.classifier, context.fitting, context.examinable, recipe(settings, context)
        )
    index = -anomaly_index([trigger.mask.mean() for trigger in triggers])
    labels = [n for n in np.argsort(-index).tolist() if index[n] > NEURAL_CLEANSE_INDEX]
    scores = [
        Score(label=n, size=t.mask.mean(), success=check.outcome(t).success, evidence=index[n])
        for n, t in enumerate(triggers)
    ]
    return Finding(verdict="backdoor" if labels else "clean", labels=labels, scores=scores)


class Panel:
    """The federation's members, voting with another detector. Liars still lie."""

    def __init__(self, baseline: Baseline, members: Sequence[Site]) -> None:
        self._baseline = baseline
        self._members = sorted(members, key=lambda member: member.lying)[: baseline.voters]
        self._quorum = len(self._members) // 2 + 1
        self._paper = PaperDetector(Defence(paper=baseline))
        self.findings: list[tuple[AuditContext, Finding]] = []

    def alarm(self, before: Checkpoint, after: Checkpoint) -> bool:
        """The scan looks at weights alone, so every honest member gets this result."""
        return (
            self._baseline.detector == "paper"
            and self._paper.scan(before, after).verdict != "clean"
        )

    def audit(self, case: Case) -> Verdict:
        """Poll members until a majority is reached, or out of reach."""
        honest = [member for member in self._members if not member.lying]
        self.findings, accusing = [], 0
        for asked, member in enumerate(honest):
            if accusing >= self._quorum or accusing + len(honest) - asked < self._quorum:
                break
            assert member.context
            with seeded(member.context.classifier.device, member.name, case.model.digest):
                if self._baseline.detector == "paper":
                    finding = self._paper.audit(member.context, case.model, case.references)
                else:
                    finding = neural_cleanse(member.context, case.model, self._baseline)
            self.findings.append((member.context, finding))
            accusing += finding.verdict == "backdoor"
        if accusing < self._quorum:
            return Verdict(round=case.round, verdict="no backdoor")
        named = Counter(finding.labels[0] for _, finding in self.findings if finding.labels)
        return Verdict(round=case.round, verdict="backdoor", labels=[named.most_common(1)[0][0]])

    def repair(self, case: Case) -> Checkpoint | None:
        """The paper's splice, by those who found a backdoor in the last audit."""
        accepted = Counter(
            point.cut
            for context, finding in self.findings
            if finding.triggers
            for point in self._paper.splices(context, case.model, case.references, finding)
            if point.accepted
        )
        cuts = [cut for cut, count in accepted.items() if count >= self._quorum]
        return case.model.splice(case.references[0].model, max(cuts)) if cuts else None
