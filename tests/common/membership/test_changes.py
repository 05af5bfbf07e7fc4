"""Admitting, removing, amending and renewing, while a real federation runs."""

import shutil
import threading
from datetime import timedelta

import pytest

from fedwarden.client.tools.doctor import Doctor
from fedwarden.client.tools.verify import verify_kit
from fedwarden.client.transport import runner
from fedwarden.common.config import documents
from fedwarden.common.errors import HaltedError, SetupError
from fedwarden.common.membership import joining
from fedwarden.common.membership.bulletin import Bulletin
from fedwarden.common.membership.governing import Admin
from fedwarden.common.membership.kit import Kit
from support import live
from support.scripted import Scripted, learners


class Held(Scripted):
    """Holds round 2 open until it is released."""

    def __init__(self, name):
        super().__init__(name)
        self.reached, self.released = threading.Event(), threading.Event()

    def train(self, model, round_number, *rest):
        if round_number == 2:
            self.reached.set()
            self.released.wait()
        return super().train(model, round_number, *rest)


def held_run(made):
    held = Held("a")
    parties = live.start(made, learners(made) | {"a": held})
    held.reached.wait()
    return held, parties, made["a"].path.parent


def amend(folder, *assignments):
    admin = Admin(folder)
    for assignment in assignments:
        documents.assign(admin.draft, assignment)
    return admin.sign()


def test_a_site_joins_mid_run_with_keys_that_never_leave_it(kits, tmp_path, caplog):
    caplog.set_level("INFO", "fedwarden")
    made = kits("abc", run={"rounds": 4})
    held, parties, folder = held_run(made)
    site, before = tmp_path / "elsewhere", made["b"].read("tls.crt")
    joining.request(site, "Zürich")
    assert Admin(folder).admit(documents.read(site / "request.toml", joining.Request)) == [
        "admit Zürich"
    ]
    joining.install(site, Bulletin.read(folder / "bulletin.toml"))
    newcomer, learner = Kit.open(site, "client"), Scripted("Zürich")
    parties["new"] = live.in_thread(runner.run, newcomer, learner)
    live.wait_until(lambda: "certify the charter that admits" in caplog.text)
    held.released.set()
    assert not live.finish(parties)
    history, _ = verify_kit(newcomer)
    assert (history.charter.version, history.keys_dealt) == (2, 2)
    assert "Zürich" in history.lineage.cohorts[3]
    assert live.final_model(newcomer).digest == live.final_model(made["a"]).digest
    assert made["b"].read("tls.crt") == before
    elsewhere = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not any(key.read_bytes() in elsewhere for key in site.glob("*.key"))


def test_a_removed_member_is_cut_off_at_once_and_never_gets_the_new_secret(kits, tmp_path):
    made = kits(run={"rounds": 4})
    made["e"] = Kit.open(shutil.move(made["e"].path, tmp_path / "e"), "client")
    held, parties, folder = held_run(made)
    Admin(folder).remove("e")
    with pytest.raises(SetupError, match="not on the roster"):
        parties.pop("e").result(60)  # While round 2 is still open.
    held.released.set()
    assert not live.finish(parties)
    history, models = verify_kit(made["a"].reopen())
    assert (history.lineage.cohorts[2], history.lineage.cohorts[4]) == (tuple("abcd"),) * 2
    assert history.key not in (b"", made["e"].chain().history.key)
    assert (history.lineage.models[1].round, models) == (
        1,
        5,
    )  # Checkpoints from before still open.
    assert live.final_model(made["e"])


def test_a_new_charter_frees_a_run_that_is_paused_for_a_lost_member(kits, caplog):
    caplog.set_level("INFO", "fedwarden")
    made = kits("abcd", run={"min_cohort": 4, "absences": "skip"}, deadlines={"join": 0.1})
    parties = live.start(made, {name: Scripted(name) for name in "abc"})
    live.wait_until(lambda: "train: waiting for d (paused)" in caplog.text)
    amend(made["a"].path.parent, "run.min_cohort=3")
    assert not live.finish(parties)
    assert made["a"].chain().history.round == 3


@pytest.mark.parametrize("halted", [False, True])
def test_an_ended_run_is_extended_to_the_model_of_a_longer_one(kits, tmp_path, halted):
    made = kits("abc", run={"rounds": 2, "max_failures": 1, "server_momentum": 0.5})
    folder = made["a"].path.parent
    longer = shutil.copytree(folder, tmp_path / "longer")
    errors = live.run(made, learners(made, {"ruins": {2}} if halted else {}))
    assert [type(error) for error in errors.values()] == [HaltedError] * 4 * halted
    digests = []
    for where in (folder, longer):
        assert amend(where, "run.rounds=5", "run.max_failures=2")[0] == "run.rounds = 5"
        again = {name: Kit.open(where / name, "client") for name in made}
        assert not live.run(again, learners(again, {"ruins": {2}} if halted else {}))
        assert again["a"].chain().history.round == 5
        digests.append(live.final_model(again["a"]).digest)
    assert digests[0] == digests[1]


def test_certificates_warn_before_they_expire_and_renew_without_a_restart(kits, caplog):
    made = kits("abc")
    folder = made["a"].path.parent
    Admin(folder).renew(timedelta(days=5))
    held, parties, _ = held_run({name: kit.reopen() for name, kit in made.items()})
    assert "the certificate of this kit expires on" in caplog.text
    assert "the certificate of b expires on" in caplog.text

    def tls():
        checks = Doctor(made["b"].reopen(), made["b"].charter.coordinator).checks()
        return {
            check.name: check.result for check in checks if check.name in ("certificate", "tls")
        }

    assert tls() == {"certificate": "warning", "tls": "warning"}
    Admin(folder).renew()
    assert tls() == {"certificate": "ok", "tls": "ok"}
    held.released.set()
    assert not live.finish(parties)
