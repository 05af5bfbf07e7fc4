"""By default a run waits for every member, and for the admin's word on a weight."""

import pytest

from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.common.errors import UnreachableError
from fedwarden.common.ledger import summary
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership import joining
from fedwarden.common.membership.governing import Admin
from fedwarden.common.membership.kit import Kit
from fedwarden.lab.local.federation import Federation, MemoryStore
from support import live
from support.commands import fedwarden, status
from support.scripted import Scripted, amended, at_step, federate, learners


def paused(federation):
    federation.run(lambda: federation.coordinator.waiting and federation.coordinator.waiting.paused)
    return federation.coordinator.waiting


@pytest.mark.parametrize("step", [Step.ROUND, Step.SUM])
def test_the_run_waits_for_an_absent_site_and_ends_as_if_it_had_never_left(kits, step):
    made = kits()
    calm, federation = federate(made), federate(made)
    calm.run()
    federation.run_to_round(2)
    at_step(federation, step).stop("e")
    assert paused(federation).members == {"e"}
    federation.pass_time(federation.now + 20 * 3600)
    federation.start("e")
    federation.run()
    assert federation.history.model == calm.history.model
    assert federation.learners["a"].trained == [1, 2, 3]


@pytest.mark.parametrize("absences", ["wait", "skip"])
def test_a_failure_of_ten_seconds_is_retried_with_a_growing_delay(kits, absences):
    tries = []

    class Flaky(Scripted):
        def train(self, *arguments):
            tries.append(federation.now)
            if federation.now < 10:
                raise TrainingError("the disk is busy")
            return super().train(*arguments)

    made = kits("abc", run={"rounds": 1, "absences": absences})
    federation = Federation(made, learners(made) | {"c": Flaky("c")})
    federation.run()
    assert tries == [0, 1, 3, 7, 15]
    assert (federation.history.lineage.cohorts, federation.learners["a"].trained) == (
        {1: tuple("abc")},
        [1],
    )


def test_a_site_whose_training_keeps_failing_is_awaited_and_never_summed_as_zero(kits):
    federation = federate(kits(), e={"fails": {2}})
    with pytest.raises(UnreachableError, match=r"train phase .* waiting for e\."):
        federation.run()
    assert (federation.history.round, federation.history.failures) == (1, [])


def test_a_site_that_loses_its_state_in_mid_round_costs_only_that_rounds_training(kits):
    federation = at_step(federate(kits()), Step.SUM)
    federation.stores["e"] = MemoryStore()
    federation.start("e")
    federation.run()
    assert set(federation.history.lineage.cohorts.values()) == {tuple("abcde")}
    assert federation.learners["a"].trained == [1, 1, 2, 3]


def test_status_gives_the_command_that_excuses_a_site_and_the_run_then_goes_on(kits):
    made = kits("abcd", deadlines={"join": 0.1})
    folder, parties = made["a"].path.parent, live.start(made, {n: Scripted(n) for n in "abc"})
    live.wait_until(lambda: (status(folder / "a")["waiting"] or {}).get("paused"))
    shown = fedwarden("status", folder / "a")
    assert "waiting for d (paused)" in shown
    command = shown.partition("run: fedwarden ")[2].splitlines()[0]
    assert "show roughly the update of d" in fedwarden(*command.replace("DIR", str(folder)).split())
    assert not live.finish(parties)
    assert (status(folder / "a")["state"], status(folder / "a")["excused"]) == ("finished", ["d"])


def test_an_excused_site_takes_part_again_and_nobody_trains_twice(kits):
    made = kits(run={"rounds": 4})
    federation, admin = federate(made), Admin(made["a"].path.parent)
    federation.run_to_round(2)
    federation.stop("e")
    paused(federation)
    admin.excuse(["e"])
    amended(federation, admin).run_to_round(3)
    admin.excuse(["e"], excused=False)
    amended(federation, admin).start("e")
    federation.run()
    cohorts = ["".join(cohort) for cohort in federation.history.lineage.cohorts.values()]
    assert (cohorts, federation.learners["a"].trained) == (
        ["abcde", "abcd", "abcd", "abcde"],
        [1, 2, 3, 4],
    )


def test_the_admin_can_go_on_after_losing_sites_twice(kits):
    made = kits("abcdefg")
    federation, admin = federate(made), Admin(made["a"].path.parent)
    admin.excuse(["f", "g"])
    amended(federation, admin).run_to_round(2)
    for name in "de":
        federation.stop(name)
    admin.draft["run"]["dishonest"] = 1
    admin.sign()
    admin.excuse(["d", "e"])
    amended(federation, admin).run()
    assert federation.history.lineage.cohorts[3] == tuple("abc")


def test_two_of_three_and_the_admin_replace_a_site_that_left_without_endorsing(kits):
    made = kits("abc")
    federation, folder = federate(made), made["a"].path.parent
    federation.run(
        lambda: federation.history.round and federation.coordinator.waiting.phase == "certify"
    )
    federation.stop("c")
    assert paused(federation).phase == "certify"
    admin = Admin(folder)
    admin.admit(joining.request(folder / "d", "d"))
    admin = Admin(folder)
    admin.excuse(["c"])
    amended(federation, admin).run(lambda: federation.history.charter.version == 2)
    made["d"], federation.learners["d"] = Kit.open(folder / "d", "client"), Scripted("d")
    federation.stores["d"] = MemoryStore()
    federation.start("d")
    federation.run()
    assert federation.history.lineage.cohorts[3] == tuple("abd")
    assert made["a"].chain(federation.stores["a"].ledger).history.step is Step.FINISHED


def test_an_outsized_claim_stops_the_start_until_the_admin_runs_the_command_it_gives(kits, caplog):
    made = kits("abc", run={"rounds": 1})
    folder, parties = made["a"].path.parent, live.start(made, learners(made, c={"samples": 25_000}))
    live.wait_until(lambda: status(folder / "a")["step"] == "vouch")
    shown = fedwarden("status", folder / "a")
    for text in (
        "c claims 25,000 samples, far more than the others (a 100, b 100)",
        "c has 99% of the weight",
    ):
        assert text in shown
        assert text in caplog.text
    command = shown.partition("run: fedwarden ")[2].splitlines()[0]
    fedwarden(*command.replace("DIR", str(folder)).split())
    assert not live.finish(parties)
    assert status(folder / "b")["weights"] == {"a": 100, "b": 100, "c": 25_000}
    fedwarden("report", folder / "b", folder / "report.html")
    assert "<td>25,000</td><td>99.2%</td>" in (folder / "report.html").read_text()


def test_a_latecomers_outsized_claim_waits_too_and_the_admin_may_count_less(kits):
    made = kits(run={"absences": "skip"})
    federation, admin = federate(made, e={"samples": 10**6}), Admin(made["a"].path.parent)
    federation.stop("e")
    federation.run_to_round(2)
    federation.start("e")
    at_step(federation, Step.VOUCH)
    admin.vouch("e", 400)
    amended(federation, admin).run()
    assert summary.status(federation.history)["weights"]["e"] == 400
    assert federation.history.sums.last_round.weights["e"] == 0.5


def test_a_hung_trainer_fails_its_health_check_and_holds_nobody_at_the_finish(kits):
    class Hung(Scripted):
        def train(self, *arguments):
            live.wait_until(lambda: released)
            return super().train(*arguments)

    class Slow(Scripted):  # Holds round 2 open while the health checks run.
        def train(self, model, round_number, *rest):
            live.wait_until(lambda: round_number != 2 or checked)
            return super().train(model, round_number, *rest)

    released = checked = False
    made = kits("abcd", run={"absences": "skip"}, deadlines={"train": 2, "linger": 0.1})
    parties = live.start(made, learners(made) | {"a": Slow("a"), "d": Hung("d")})
    hung = parties.pop("d")
    live.wait_until(lambda: (notice := live.notice(made["d"])) and "d" in notice.hung)
    assert "waited for it in vain" in fedwarden("health", made["d"].path, expect=1)
    fedwarden("health", made["b"].path)
    checked = True
    assert not live.finish(parties)
    released = True
    hung.exception(60)


def test_the_coordinator_says_when_no_site_has_the_model_any_more(kits, caplog):
    federation = federate(kits("abc"))
    federation.run_to_round(2)
    for name in "abc":
        federation.stores[name] = MemoryStore()
        federation.start(name)
    paused(federation)
    assert "no connected member has it. If every site has lost its state" in caplog.text
