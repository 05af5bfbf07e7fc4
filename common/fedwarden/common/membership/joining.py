"""A site's side of membership: it makes its own keys, and installs the admin's bulletins."""

import hashlib
from pathlib import Path
from typing import Literal, Self

import tomli_w
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import model_validator

from fedwarden.common.config import documents
from fedwarden.common.config.charter import Hex32, Member, Name
from fedwarden.common.config.settings import Table
from fedwarden.common.errors import SetupError
from fedwarden.common.membership import tls
from fedwarden.common.membership.bulletin import Bulletin, render
from fedwarden.common.membership.kit import BULLETIN, CHARTER, Kit, Manifest
from fedwarden.common.storage.files import require_empty, write_private

REQUEST = "request.toml"


class Request(Table):
    """The contents of `request.toml`: a name and three public keys."""

    format: Literal[1] = 1
    name: Name
    signing_key: Hex32
    sealing_key: Hex32
    tls_key: str  # A P-256 point.

    @model_validator(mode="after")
    def _usable(self) -> Self:
        # Nothing can be sealed to a key of low order, which would stop every dealer.
        sealing = X25519PublicKey.from_public_bytes(bytes.fromhex(self.sealing_key))
        try:
            X25519PrivateKey.generate().exchange(sealing)
            _ = self.tls
        except ValueError:
            raise ValueError("a key is not valid; have the site send its request again") from None
        return self

    @property
    def tls(self) -> ec.EllipticCurvePublicKey:
        point = bytes.fromhex(self.tls_key)
        return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)

    @property
    def fingerprint(self) -> str:
        return short_fingerprint(self.model_dump_json())

    @property
    def member(self) -> Member:
        fields = self.model_dump(exclude={"format", "tls_key"})
        return Member(**fields, tls_key=tls.fingerprint(self.tls))


def short_fingerprint(text: str) -> str:
    """A fingerprint of `text` that two people can compare by telephone."""
    return hashlib.sha256(text.encode()).digest()[:16].hex("-", 2)


class Keys:
    """A new client's private keys."""

    def __init__(self, name: str) -> None:
        self._signing, self._sealing = Ed25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._tls = tls.new_key()
        point = serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
        fields = {
            "name": name,
            "signing_key": self._signing.public_key().public_bytes_raw().hex(),
            "sealing_key": self._sealing.public_key().public_bytes_raw().hex(),
            "tls_key": self._tls.public_key().public_bytes(*point).hex(),
        }
        self.request = documents.validate(fields, Request, "client")

    def write(self, kit: Path) -> None:
        manifest = Manifest(role="client", name=self.request.name)
        manifest.write(kit, signing=self._signing, sealing=self._sealing, tls=self._tls)


def request(kit: Path, name: str) -> Request:
    """Make a kit with new keys, and the request that the admin needs to admit it."""
    require_empty(kit)
    keys = Keys(name)
    keys.write(kit)
    write_private(kit / REQUEST, tomli_w.dumps(keys.request.model_dump()).encode())
    return keys.request


def install(path: Path, bulletin: Bulletin) -> None:
    """Put a bulletin into a kit. A kit trusts the admin of its first bulletin, and no other."""
    manifest = Manifest.read(path)
    if manifest.admin_key not in (None, bulletin.admin_key):
        raise SetupError(f"this bulletin is from another federation than the kit {path}")
    held = Bulletin.read(path / BULLETIN).versions if manifest.admin_key else ()
    if bulletin.versions[: len(held)] != held:
        raise SetupError(
            f"{path} has version {len(held)} of the charter, and this bulletin does not follow it. "
            "Ask the admin for the newest."
        )
    kit = Kit(path, manifest, bulletin)
    issued = bulletin.certificates.get(manifest.name, "").encode()
    certificate = tls.issued_by(kit.charter.authority, issued)
    key = kit.key("tls.key", ec.EllipticCurvePrivateKey) if certificate else None  # type: ignore[type-abstract]
    if certificate and key and certificate.public_key() == key.public_key():
        write_private(path / "tls.crt", issued)
    elif manifest.role == "client" and not manifest.admin_key:
        raise SetupError(
            f"this bulletin does not admit the keys in {path}. Have the admin run `fedwarden "
            f"admit` on {path / REQUEST}, and send the bulletin that it writes."
        )
    # In this order, a crash leaves a kit that opens.
    write_private(path / BULLETIN, bulletin.to_bytes())
    write_private(path / CHARTER, render(kit.charter))
    if not manifest.admin_key:
        manifest.model_copy(update={"admin_key": bulletin.admin_key}).write(path)
