"""`verify` on the kits that a real run leaves."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from fedwarden.client.protocol.store import model_name
from fedwarden.client.tools.verify import verify_kit
from fedwarden.common.errors import StorageError
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage import disk
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.proto.v1 import ledger_pb2 as pb
from support import live
from support.commands import fedwarden
from support.kits import make_kits
from support.scripted import learners


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    made = make_kits(tmp_path_factory.mktemp("run"), "abc")
    assert not live.run(made, learners(made, c={"attacks": {2}}))
    return made["a"]


@pytest.fixture
def kit(finished, tmp_path):
    return Kit.open(shutil.copytree(finished.path, tmp_path / "a"), "client")


def execute(kit, statement, *values):
    with closing(sqlite3.connect(kit.state / disk.LEDGER)) as database, database:
        database.execute(statement, values)


def test_a_changed_ledger_fails_the_command(kit):
    assert "verified" in fedwarden("verify", kit.path)
    certificate = pb.Certificate.FromString(disk.read_ledger(kit.state)[5])
    entry = pb.Entry.FromString(certificate.entry)
    assert entry.round.verdict == pb.ALARM
    entry.round.verdict = pb.CLEAN
    certificate.entry = entry.SerializeToString()
    execute(
        kit, "UPDATE ledger SET certificate = ? WHERE height = 5", certificate.SerializeToString()
    )
    assert "entry 5 of the ledger does not verify" in fedwarden("verify", kit.path, expect=5)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM ledger WHERE height = 2",
        "DELETE FROM ledger WHERE height = (SELECT MAX(height) FROM ledger)",
        "UPDATE ledger SET height = 99 WHERE height = 2",
        "INSERT INTO ledger SELECT 99, certificate FROM ledger WHERE height = 2",
        "PRAGMA user_version = 99",
    ],
)
def test_dropped_moved_and_added_entries_fail(kit, statement):
    execute(kit, statement)
    with pytest.raises(StorageError):
        verify_kit(kit)


def test_any_flipped_bit_fails(kit):
    ledger, rng = disk.read_ledger(kit.state), random.Random(0)
    for _ in range(200):
        changed = [bytearray(certificate) for certificate in ledger]
        victim = rng.choice(changed)
        victim[rng.randrange(len(victim))] ^= 1 << rng.randrange(8)
        with pytest.raises(StorageError):
            Chain(kit.charter, kit.charter_digest, map(bytes, changed))


def test_an_entry_with_a_minority_of_endorsements_fails(kit):
    certificate = pb.Certificate.FromString(disk.read_ledger(kit.state)[0])
    del certificate.endorsements[1:]
    with pytest.raises(StorageError, match="1 of 3 endorsements"):
        Chain(kit.charter, kit.charter_digest, [certificate.SerializeToString()])


def test_a_changed_or_missing_model_fails(kit):
    blobs, name = BlobStore(kit.state), model_name(kit.chain().history.model.digest)
    content, weights = blobs[name], live.final_model(kit).values
    for old, new in ((b"w0", b"w9"), (weights.tobytes(), (weights + 1).tobytes())):
        blobs[name] = content.replace(old, new)
        with pytest.raises(StorageError, match="damaged"):
            verify_kit(kit)
    del blobs[name]
    with pytest.raises(StorageError, match="missing"):
        verify_kit(kit)
