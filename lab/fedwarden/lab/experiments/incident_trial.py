"""One trial: a clean run that leaves snapshots, or an attack that branches off one."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import joblib

from fedwarden.client.defence.findings import Finding
from fedwarden.client.defence.paper import weight_change
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training.devices import pick_device
from fedwarden.common.errors import UnreachableError
from fedwarden.common.ledger import summary, tallies
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.attacks.attacker import Attack, Attacker
from fedwarden.lab.attacks.triggers import Backdoor, accuracy
from fedwarden.lab.experiments.baselines import Case, Panel
from fedwarden.lab.experiments.config import Experiment
from fedwarden.lab.experiments.records import BaselineResult, CutResult, Result, Spec, Verdict
from fedwarden.lab.experiments.setup import Setup, quietly
from fedwarden.lab.experiments.site import Site
from fedwarden.lab.local.federation import Federation

CURVE_IMAGES = 500


def run(experiment: Experiment, spec: Spec, cache: Path, device: str, ordinal: int) -> Result:
    """Run one trial. `ordinal` counts the trials of its kind, for baselines that see only some."""
    with quietly():
        return _Trial(Setup(experiment, spec.seed, cache, pick_device(device)), spec, ordinal).run()


def snapshot_path(experiment: Experiment, spec: Spec, cache: Path, round_number: int) -> Path:
    """The clean run just before a round; one past the last round is its end."""
    return cache / experiment.run_folder(spec.seed, spec.profile) / f"before-{round_number}.joblib"


class _Trial:
    def __init__(self, setup: Setup, spec: Spec, ordinal: int) -> None:
        self._started, self._setup, self._spec = time.process_time(), setup, spec
        experiment, kits = setup.experiment, setup.kits(spec.profile)
        self._attack = attack = experiment.attacks[spec.attack] if spec.attack else None
        self._members = {name: Site(setup, kit) for name, kit in kits.items()}
        stores = joblib.load(self._snapshot(attack.start)) if attack else None
        self._federation = Federation(kits, self._members, stores)
        self._first_height = self._federation.history.height
        self._attackers = self._recruit(attack) if attack else []
        self._witness = next(member for member in self._members.values() if not member.lying)
        self._panels = {
            name: Panel(baseline, list(self._members.values()))
            for name, baseline in experiment.shadows.items()
            if spec.profile == "default" and ordinal < (baseline.trials or ordinal + 1)
        }
        self._baselines = {name: BaselineResult() for name in self._panels}
        self._cases: list[tuple[Case, Finding]] = []
        self._weight_change: list[float] = []
        self._clean_votes: dict[bytes, int] = {}
        self._witness.scanned = self._scanned
        for member in self._members.values():
            member.audited = self._witnessed if member is self._witness else self._audited

    def _recruit(self, attack: Attack) -> list[str]:
        """Make attackers of members invited to the attack's first round, and liars of others."""
        setup, spec, history = self._setup, self._spec, self._federation.history
        invited = history.invited
        names = [
            invited[(spec.target + spec.repeat + n) % len(invited)] for n in range(attack.attackers)
        ]
        backdoor = setup.backdoor(attack, spec.target)

        def share() -> float:  # Sample counts are public, so attackers know their weight.
            sizes = {name: len(setup.shares[name]) for name in history.invited}
            return sum(sizes.get(name, 0) for name in names) / sum(sizes.values())

        for index, name in enumerate(names):
            self._members[name].attacker = Attacker(
                attack,
                backdoor,
                setup.shares[name],
                setup.experiment.training,
                index,
                spec.repeat,
                share,
            )
        others = [name for name in reversed(self._members) if name not in names]
        for name in [*names, *others[: attack.liars]]:
            self._members[name].lying = True
        return names

    def _scanned(self, before: Checkpoint, after: Checkpoint) -> None:
        history = self._federation.history
        if history.step is Step.ROUND:
            self._weight_change = self._weight_change or weight_change(before, after).tolist()
            for name, panel in self._panels.items():
                if panel.alarm(before, after):
                    self._baselines[name].alarms.append(history.round + 1)

    def _witnessed(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> None:
        history = self._federation.history
        if history.step is Step.AUDIT and not (self._attack and self._cases):
            self._cases.append((Case(history.round, model, references), finding))
        self._audited(model, references, finding)

    def _audited(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> None:
        """Once a majority has voted clean no vote can matter, so the rest are not waited for."""
        federation, head = self._federation, self._federation.history.head
        self._clean_votes[head] = self._clean_votes.get(head, 0) + (finding.verdict == "clean")
        if self._clean_votes[head] >= federation.history.members.majority and self._cases:
            federation.hurry = True

    def run(self) -> Result:
        setup, federation = self._setup, self._federation
        end = setup.experiment.federation.rounds + 1
        if self._attack:
            before = accuracy(setup.module(federation.model(self._witness.name)), setup.test)
            with suppress(UnreachableError):  # An attack can make every site's training fail.
                federation.run()
        else:
            if setup.experiment.data.odd_site == "new_label":  # It joins half way.
                federation.stop(late := next(reversed(self._members)))
                federation.run_to_round(end // 2)
                federation.start(late)
            for start in sorted({attack.start for attack in setup.experiment.attacks.values()}):
                federation.run_to_round(start)
                self._save(start)
            federation.run()
            self._save(end)
        result = self._result()
        if self._attack:
            clean = Federation(federation.kits, {}, joblib.load(self._snapshot(end)))
            self._score_attack(result, clean.model(self._witness.name))
            result.accuracy_before = before
        self._run_baselines()
        result.shadows, result.seconds = self._baselines, time.process_time() - self._started
        return result

    def _snapshot(self, round_number: int) -> Path:
        return snapshot_path(self._setup.experiment, self._spec, self._setup.cache, round_number)

    def _save(self, round_number: int) -> None:
        path = self._snapshot(round_number)
        stores, shared = self._federation.stores, dict[bytes, bytes]()
        for store in stores.values():  # Every client holds the same models; store each once.
            store.blobs.update({n: shared.setdefault(c, c) for n, c in store.blobs.items()})
        joblib.dump(stores, draft := path.with_suffix(".draft"))
        draft.replace(path)

    def _result(self) -> Result:
        federation, setup = self._federation, self._setup
        records = federation.coordinator.chain.records()
        rounds = [r for r in records if r.is_round]
        status = summary.status(federation.history)
        return Result(
            spec=self._spec,
            state=status["state"],
            scans=[
                Verdict(round=r.round, verdict=tallies.verdict_name(r.entry.round.verdict))
                for r in rounds
                if r.entry.height >= self._first_height
            ],
            audits=[
                Verdict(
                    round=r.round,
                    verdict=tallies.verdict_name(r.entry.audit.verdict),
                    labels=list(r.entry.audit.labels),
                )
                for r in records[self._first_height :]
                if r.step is Step.AUDIT
            ],
            outcomes=[
                incident.outcome or "open"
                for incident in federation.history.incidents
                if incident.entries[0] >= self._first_height
            ],
            suspects=status["suspects"],
            attackers=self._attackers,
            accuracy_by_round={
                r.round: r.metrics.values["accuracy"] for r in rounds if r.metrics.values
            },
            accuracy=accuracy(setup.module(federation.model(self._witness.name)), setup.test),
            scores=list(self._cases[0][1].scores) if self._cases else [],
            weight_change=self._weight_change,
            seconds=0,
        )

    @property
    def _backdoor(self) -> Backdoor:
        attacker = self._members[self._attackers[0]].attacker
        assert attacker
        return attacker.backdoor

    def _score_attack(self, result: Result, clean: Checkpoint) -> None:
        setup, backdoor = self._setup, self._backdoor
        result.clean_accuracy = accuracy(setup.module(clean), setup.test)
        if backdoor.trigger == "none":
            return
        released = self._federation.model(self._witness.name)
        result.success = backdoor.success(setup.module(released), setup.test)
        result.clean_success = backdoor.success(setup.module(clean), setup.test)
        if (
            self._cases
            and self._spec.repeat == 0
            and self._spec.target == setup.experiment.targets[0]
            and not setup.experiment.independent
        ):
            case, test = self._cases[0][0], setup.test.subset(slice(CURVE_IMAGES))
            for cut in range(case.model.layout.layers + 1):
                module = setup.module(case.model.splice(case.references[0].model, cut))
                point = CutResult(
                    cut=cut, success=backdoor.success(module, test), accuracy=accuracy(module, test)
                )
                result.curve.append(point)

    def _run_baselines(self) -> None:
        for name, panel in self._panels.items():
            baseline = self._baselines[name]
            for case, _ in self._cases:
                baseline.audits.append(panel.audit(case))
                baseline.scores = baseline.scores or list(panel.findings[0][1].scores)
                if self._attack and (repaired := panel.repair(case)):
                    module = self._setup.module(repaired)
                    baseline.repaired_success = self._backdoor.success(module, self._setup.test)
