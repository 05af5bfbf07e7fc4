"""Who can change the charter, and how."""

import hashlib

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwarden.common.config import documents
from fedwarden.common.errors import PeerError, SetupError
from fedwarden.common.ledger import amendments, decisions, statements
from fedwarden.common.membership import founding, joining
from fedwarden.common.membership.bulletin import Bulletin
from fedwarden.common.membership.governing import Admin
from fedwarden.common.membership.kit import Kit
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.kits import make_kits


def test_an_edit_saved_on_windows_is_signed_and_the_admins_comments_stay(kits):
    kit = kits("abc")["a"]
    path = kit.path.parent / "federation.toml"
    text = path.read_text().replace("rounds = 3", "rounds = 9  # agreed in Zürich")
    path.write_bytes(saved := text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Admin(path.parent).sign() == ["run.rounds = 9"]
    assert Admin(path.parent).sign() == []
    assert (kit.reopen().charter.run.rounds, kit.reopen().charter.version) == (9, 2)
    assert (path.read_bytes(), kit.reopen().charter_digest) == (saved, kit.charter_digest)


def test_a_whole_roster_cannot_change_the_charter_without_the_admin(kits):
    made = kits("abc")
    chain, charter = made["a"].chain(), made["a"].charter
    forged = amendments.sign(
        charter.model_copy(update={"version": 2}), Ed25519PrivateKey.generate()
    )
    entry = pb.Entry(format=1, parent=chain.history.head, amendment=forged).SerializeToString()
    endorsement = pb.Endorsement(entry=hashlib.sha256(entry).digest())
    signed = [
        statements.sign(k.identity(), chain.history, endorsement=endorsement) for k in made.values()
    ]
    with pytest.raises(PeerError, match="admin's signature"):
        decisions.check(chain.history, entry)
    with pytest.raises(PeerError, match="admin's signature"):
        chain.append(pb.Certificate(entry=entry, endorsements=signed))


def test_versions_cannot_be_skipped_replayed_or_rolled_back(kits):
    kit = kits("abc")["a"]
    for rounds in (4, 5):
        admin = Admin(kit.path.parent)
        admin.draft["run"]["rounds"] = rounds
        admin.sign()
    first, _, third = kit.reopen().bulletin.signed
    for signed in (first, third):
        with pytest.raises(PeerError, match="does not follow version 1"):
            decisions.amend(kit.chain().history, signed)
    with pytest.raises(SetupError, match="Ask the admin for the newest"):
        joining.install(kit.path, kit.bulletin)


def test_a_kit_trusts_one_admin(kits, tmp_path):
    with pytest.raises(SetupError, match="another federation"):
        joining.install(kits("abc")["a"].path, make_kits(tmp_path / "other", "abc")["a"].bulletin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda draft: draft.update(federation="x"), "federation cannot change"),
        (lambda draft: draft["members"][0].update(name="z"), "fedwarden admit"),
        (lambda draft: draft.update(members=draft["members"][:3]), "one at a time"),
    ],
)
def test_a_charter_that_could_not_take_effect_is_not_signed(kits, change, message):
    kit = kits("abcdefg")["a"]
    admin = Admin(kit.path.parent)
    change(admin.draft)
    with pytest.raises(SetupError, match=message):
        admin.sign()
    assert kit.reopen().charter.version == 1


def test_a_federation_can_be_founded_from_requests_alone(tmp_path):
    requests = [joining.request(tmp_path / name, name) for name in "abcd"]
    with pytest.raises(SetupError, match="has not joined"):
        Kit.open(tmp_path / "a", "client")
    founding.found(tmp_path / "admin", [], {}, requests[:3])
    bulletin = Bulletin.read(tmp_path / "admin/bulletin.toml")
    joining.install(tmp_path / "a", bulletin)
    assert Kit.open(tmp_path / "a", "client").identity().name == "a"
    with pytest.raises(SetupError, match="does not admit the keys"):
        joining.install(tmp_path / "d", bulletin)


def test_a_request_with_a_key_that_nothing_can_be_sealed_to_is_refused(tmp_path):
    fields = joining.request(tmp_path, "a").model_dump() | {"sealing_key": "00" * 32}
    with pytest.raises(SetupError, match="a key is not valid"):
        documents.validate(fields, joining.Request, "request")


@pytest.mark.parametrize("setting", ["images.labels=[dog,cat]", "images.size=32"])
def test_the_labels_and_size_of_a_task_with_no_code_cannot_be_amended(kits, setting):
    kit = kits("abc", images={"model": "resnet18", "labels": ["cat", "dog"]})["a"]
    admin = Admin(kit.path.parent)
    documents.assign(admin.draft, setting)
    with pytest.raises(SetupError, match=r"\[images\] cannot change"):
        admin.sign()
