"""A kit: the folder that holds all that one party needs, and its state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common import certificates, documents, storage
from fedwarden.common.charter import Charter, Hex32, digest
from fedwarden.common.errors import SetupError
from fedwarden.common.identity import Identity
from fedwarden.common.ledger import summary
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.ledger.history import History
from fedwarden.common.settings import Table

Role = Literal["admin", "coordinator", "client"]
Key = TypeVar("Key")
LABEL, CHARTER, SIGNATURE = "kit.toml", "federation.toml", "federation.sig"
_RECOPY = "Copy the kit again from the folder that `fedwarden init` wrote."


class Label(Table):
    """The contents of `kit.toml`: whose kit this is, and which admin it trusts."""

    format: Literal[1] = 1
    role: Role
    name: str
    admin_key: Hex32


@dataclass(frozen=True)
class Kit:
    """A kit whose charter has been checked against the admin's signature."""

    path: Path
    label: Label
    charter: Charter
    charter_digest: bytes

    @classmethod
    def open(cls, path: Path, *roles: Role) -> "Kit":
        """Open the kit at `path`, which must belong to one of `roles`."""
        if not (path / LABEL).is_file():
            inside = sorted(str(label.parent) for label in path.glob(f"*/{LABEL}"))
            hint = f"The kits in it are {', '.join(inside)}." if inside else ""
            raise SetupError(
                f"{path} is not a kit: it has no {LABEL}. {hint or '`fedwarden init` makes kits.'}"
            )
        label, _ = documents.read(path / LABEL, Label)
        if label.role not in roles:
            raise SetupError(
                f"{path} is the wrong kit: it belongs to the {label.role}, and this command needs "
                f"a {' or '.join(roles)} kit"
            )
        charter, tables = documents.read(path / CHARTER, Charter)
        kit = cls(path, label, charter, digest(tables))
        try:
            admin = Ed25519PublicKey.from_public_bytes(bytes.fromhex(label.admin_key))
            admin.verify(bytes.fromhex(kit.read(SIGNATURE).decode()), kit.charter_digest)
        except (InvalidSignature, ValueError):
            raise SetupError(
                f"the charter {path / CHARTER} does not match the admin's signature: it was edited "
                "or belongs to another federation. Restore it, or have the admin make the change "
                "and run `fedwarden sign`."
            ) from None
        return kit

    @property
    def state(self) -> Path:
        return self.path / "state"

    def chain(self) -> Chain:
        """The stored ledger, verified from the charter on."""
        return Chain(self.charter, self.charter_digest, storage.read_ledger(self.state))

    def records(self) -> tuple[Chain, list[summary.Record]]:
        """The verified ledger, and each of its entries in context."""
        chain = self.chain()
        return chain, summary.replay(History(self.charter, self.charter_digest), chain.certificates)

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise SetupError(
                f"cannot read {self.path / name}: {error.strerror}. Run as the kit's owner, "
                "with the whole kit in place."
            ) from None

    def key(self, name: str, kind: type[Key]) -> Key:
        try:
            key = serialization.load_pem_private_key(self.read(name), None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, kind):
            raise SetupError(f"{self.path / name} is damaged or the wrong kind of key. {_RECOPY}")
        return key

    def identity(self) -> Identity:
        """This client's keys, checked against the roster."""
        signing = self.key("signing.key", Ed25519PrivateKey)  # type: ignore[type-abstract]
        sealing = self.key("sealing.key", X25519PrivateKey)  # type: ignore[type-abstract]
        held = (
            signing.public_key().public_bytes_raw().hex(),
            sealing.public_key().public_bytes_raw().hex(),
            certificates.fingerprint(self.certificate().public_key()),
        )
        member = self.charter.roster.get(self.label.name)
        if not member or held != (member.signing_key, member.sealing_key, member.tls_key):
            raise SetupError(
                f"the keys in the kit {self.path} are not those that the roster lists for "
                f"{self.label.name!r}. {_RECOPY}"
            )
        return Identity(member.name, signing, sealing)

    def certificate(self) -> x509.Certificate:
        """This party's TLS certificate, checked here because gRPC only says "Socket closed"."""
        path = self.path / "tls.crt"
        key = self.key("tls.key", EllipticCurvePrivateKey)  # type: ignore[type-abstract]
        try:
            certificate = x509.load_pem_x509_certificate(self.read(path.name))
            authority = x509.load_pem_x509_certificate(self.charter.authority.encode())
            certificate.verify_directly_issued_by(authority)
        except (ValueError, InvalidSignature):
            raise SetupError(f"{path} is not a certificate of this federation. {_RECOPY}") from None
        if certificate.public_key() != key.public_key():
            raise SetupError(f"the certificate {path} does not belong to tls.key. {_RECOPY}")
        if problem := certificates.invalid_dates(certificate):
            raise SetupError(f"the certificate {path} {problem}. Check this host's clock.")
        return certificate
