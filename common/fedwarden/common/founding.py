"""Founding a federation: keys, the signed charter, and one kit for each party."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common import certificates, documents
from fedwarden.common.charter import Charter, digest
from fedwarden.common.errors import SetupError
from fedwarden.common.files import write_private
from fedwarden.common.kit import CHARTER, LABEL, SIGNATURE, Kit, Label, Role

_HEADER = """\
# The charter of one fedwarden federation. Every party checks it against the admin's signature.
# To change it before the run, edit the copy beside the kits and run `fedwarden sign`.

"""


def found(folder: Path, clients: Sequence[str], settings: Mapping[str, Any]) -> Charter:
    """Write the charter and the kits into `folder`.

    Args:
        settings: Charter tables that replace defaults, such as `{"run": {"rounds": 5}}`.
    """
    # Empty folders may be there already: containers mount a volume for each kit.
    if folder.is_file() or any(path.is_file() for path in folder.rglob("*")):
        raise SetupError(f"{folder} is not empty, and keys are never overwritten; use a new folder")
    authority = certificates.Authority(secrets.token_hex(16), certificates.new_key())
    admin = Ed25519PrivateKey.generate()
    keys = [
        (Ed25519PrivateKey.generate(), X25519PrivateKey.generate(), certificates.new_key())
        for _ in clients
    ]
    tables = {
        **settings,
        "federation": authority.federation,
        "authority": certificates.pem(authority.root()).decode(),
        "members": [
            {
                "name": name,
                "signing_key": signing.public_key().public_bytes_raw().hex(),
                "sealing_key": sealing.public_key().public_bytes_raw().hex(),
                "tls_key": certificates.fingerprint(tls.public_key()),
            }
            for name, (signing, sealing, tls) in zip(clients, keys, strict=True)
        ],
    }
    charter = documents.validate(tables, Charter, "charter")

    def write_kit(role: Role, name: str, **private: PrivateKeyTypes) -> None:
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name).chmod(0o700)
        label = Label(role=role, name=name, admin_key=admin.public_key().public_bytes_raw().hex())
        write_private(folder / name / LABEL, tomli_w.dumps(label.model_dump()).encode())
        for stem, key in private.items():
            write_private(folder / name / f"{stem}.key", _pem(key))

    write_kit("admin", "admin", admin=admin, authority=authority.key)
    write_kit("coordinator", "coordinator", tls=(server := certificates.new_key()))
    issued = authority.issue("coordinator", server.public_key(), host=charter.coordinator.host)
    write_private(folder / "coordinator/tls.crt", certificates.pem(issued))
    for name, (signing, sealing, tls) in zip(charter.roster, keys, strict=True):
        write_kit("client", name, signing=signing, sealing=sealing, tls=tls)
        issued = authority.issue(name, tls.public_key())
        write_private(folder / name / "tls.crt", certificates.pem(issued))
    text = _HEADER + tomli_w.dumps(charter.model_dump(), multiline_strings=True)
    write_private(folder / CHARTER, text.encode())
    _distribute(folder, admin)
    return charter


def sign(folder: Path) -> list[Path]:
    """Sign the edited charter in `folder` and copy it into the kits there, which are returned."""
    admin = Kit.open(folder / "admin", "admin")
    charter, _ = documents.read(folder / CHARTER, Charter)
    if charter.coordinator.host != admin.charter.coordinator.host:
        raise SetupError(
            "coordinator.host is in the coordinator's certificate; to change it, run "
            "`fedwarden init` again in a new folder"
        )
    if started := next(folder.glob("*/state"), None):
        raise SetupError(
            f"{started.parent} has begun a run, and its ledger is bound to the old charter; run "
            "`fedwarden init` again in a new folder"
        )
    return _distribute(folder, admin.key("admin.key", Ed25519PrivateKey))  # type: ignore[type-abstract]


def _distribute(folder: Path, admin: Ed25519PrivateKey) -> list[Path]:
    _, tables = documents.read(folder / CHARTER, Charter)
    signature = admin.sign(digest(tables)).hex() + "\n"
    kits = sorted(label.parent for label in folder.glob(f"*/{LABEL}"))
    for kit in kits:
        write_private(kit / CHARTER, (folder / CHARTER).read_bytes())
        write_private(kit / SIGNATURE, signature.encode())
    return kits


def _pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
