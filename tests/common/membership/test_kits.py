import shutil
import stat
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from fedwarden.common.config import documents
from fedwarden.common.errors import SetupError, StorageError
from fedwarden.common.membership import tls
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage import disk
from support.kits import make_kits


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_every_file_is_private_and_no_kit_holds_anothers_key(kits):
    folder = kits("abc")["a"].path.parent
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    keys = [path.read_bytes() for path in folder.rglob("*.key")]
    assert len(keys) == len(set(keys)) == 2 + 1 + 3 * 3
    assert [path.name for path in folder.glob("coordinator/*.key")] == ["tls.key"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "rounds = 3",
            "ruonds = 3",
            r"line {line}: run.ruonds: no such setting; did you mean 'rounds'",
        ),
        ("rounds = 3", 'rounds = "many"', r"line {line}: run.rounds: .*integer"),
        ("rounds = 3", "rounds = ", r"not valid TOML.*line {line}"),
        ("[defence]", "[defense]", r"line {line}: defense: .*did you mean 'defence'"),
        ('profile = "default"', 'profile = "defualt"', r"line {line}: defence.profile: .*'paper'"),
        ("min_cohort = 3", "min_cohort = 1", r"line {line}: run.min_cohort: .*3"),
        ('name = "c"', 'name = "../c"', r"line {line}: members.name: '../c' cannot name a client"),
        ("rounds = 3", "rounds = 4", "does not match the admin's signature"),
    ],
)
def test_a_changed_charter_is_refused_with_the_cause(kits, old, new, message):
    kit = kits("abc")["a"]
    path = kit.path / "federation.toml"
    line = path.read_text().split("\n").index(old) + 1
    edit(path, old, new)
    with pytest.raises(SetupError, match=message.format(line=line)):
        Kit.open(kit.path, "client")


def test_a_charter_saved_on_windows_with_accents_and_comments_still_verifies(kits):
    kit = kits(["Zürich", "São-Paulo", "北京"])["Zürich"]
    path = kit.path / "federation.toml"
    text = path.read_text(encoding="utf-8") + "# checked\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Kit.open(kit.path, "client").charter_digest == kit.charter_digest
    assert kit.identity().name == "Zürich"
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(SetupError, match="line 1: not UTF-8"):
        Kit.open(kit.path, "client")


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        ("ab", {}, "3 to 127 clients"),
        ("abA", {}, "two clients have the name 'a'"),
        (["a", "b", "Coordinator"], {}, "cannot name a client"),
        ("abc", {"run": {"cohort": 4}}, "cohort of 4"),
        ("abc", {"coordinator": {"host": "0.0.0.0"}}, "cannot dial"),
        ("abc", {"coordinator": {"host": "example.org:80"}}, "cannot dial"),
    ],
)
def test_a_bad_federation_is_refused_before_anything_is_written(tmp_path, names, settings, message):
    with pytest.raises(SetupError, match=message):
        make_kits(tmp_path / "new", names, **settings)
    assert not (tmp_path / "new").exists()


def test_kits_are_never_overwritten(kits):
    kits()
    with pytest.raises(SetupError, match="never overwritten"):
        kits()


@pytest.mark.parametrize("file", ["signing.key", "sealing.key", "tls.key", "tls.crt"])
def test_a_file_from_another_members_kit_is_noticed(kits, file):
    made = kits("abc")
    shutil.copy(made["b"].path / file, made["a"].path / file)
    with pytest.raises(SetupError, match="Copy the kit again"):
        made["a"].identity()


def test_an_expired_certificate_is_named_before_dialling(kits):
    kit = kits("abc")["a"]
    key = Kit.open(kit.path.parent / "admin", "admin").key("authority.key", EllipticCurvePrivateKey)
    authority = tls.Authority(kit.charter.federation, key)
    expired = authority.issue("a", kit.certificate().public_key(), lifetime=-timedelta(hours=1))
    (kit.path / "tls.crt").write_bytes(tls.pem(expired))
    with pytest.raises(SetupError, match="expired on"):
        kit.identity()


def test_two_processes_cannot_share_a_kit(kits):
    state = kits("abc")["a"].state
    with (
        disk.open_store(state),
        pytest.raises(SetupError, match="another process"),
        disk.open_store(state),
    ):
        pass


def test_a_failed_write_leaves_the_old_content(kits, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with disk.open_store(kits("abc")["a"].state) as store:
        store.blobs["item"] = b"old"
        monkeypatch.setattr("os.fsync", full)
        with pytest.raises(StorageError, match="No space left"):
            store.blobs["item"] = b"new"
        assert dict(store.blobs) == {"item": b"old"}


def test_a_quoted_item_of_a_list_keeps_its_comma():
    typed = """ "tumour, benign",Crohn's disease , 'a, b',, plain"""
    assert documents.split(typed) == ["tumour, benign", "Crohn's disease", "a, b", "plain"]
