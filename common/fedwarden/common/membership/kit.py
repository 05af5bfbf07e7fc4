"""A kit: the folder that holds all that one party needs, and its state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common.config import documents
from fedwarden.common.config.charter import Charter, Hex32, Member
from fedwarden.common.config.settings import Table
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import amendments
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.membership import tls
from fedwarden.common.membership.bulletin import Bulletin
from fedwarden.common.membership.identity import Identity
from fedwarden.common.storage import disk
from fedwarden.common.storage.files import write_private

Role = Literal["admin", "coordinator", "client"]
MANIFEST, CHARTER, BULLETIN = "kit.toml", "federation.toml", "bulletin.toml"
WEIGHTS = "weights.safetensors"
_RECOPY = "Copy the kit again from the folder that `fedwarden init` wrote."


class Manifest(Table):
    """The contents of `kit.toml`: whose kit this is, and which admin it trusts."""

    format: Literal[1] = 1
    role: Role
    name: str
    admin_key: Hex32 | None = None  # None until a site that asked to join gets a bulletin.

    @classmethod
    def read(cls, kit: Path) -> Manifest:
        if not (kit / MANIFEST).is_file():
            inside = sorted(str(manifest.parent) for manifest in kit.glob(f"*/{MANIFEST}"))
            hint = (
                f"The kits in it are {', '.join(inside)}."
                if inside
                else "`fedwarden init` makes kits."
            )
            raise SetupError(f"{kit} is not a kit: it has no {MANIFEST}. {hint}")
        return documents.read(kit / MANIFEST, cls)

    def write(self, kit: Path, **keys: PrivateKeyTypes) -> None:
        """Write this manifest, and the private keys that go with it."""
        kit.mkdir(parents=True, exist_ok=True)
        kit.chmod(0o700)
        for stem, key in keys.items():
            write_private(kit / f"{stem}.key", tls.private_pem(key))
        write_private(kit / MANIFEST, tomli_w.dumps(self.model_dump(exclude_none=True)).encode())


@dataclass(frozen=True)
class Kit:
    """A kit whose charters have been checked against the admin's signature."""

    path: Path
    manifest: Manifest
    bulletin: Bulletin

    @classmethod
    def open(cls, path: Path, *roles: Role) -> Kit:
        """Open the kit at `path`, which must belong to one of `roles`."""
        manifest = Manifest.read(path)
        if manifest.role not in roles:
            raise SetupError(
                f"{path} is the wrong kit: it belongs to the {manifest.role}, and this command "
                f"needs a {' or '.join(roles)} kit"
            )
        if not manifest.admin_key:
            raise SetupError(
                f"{path} has not joined a federation yet. Send its request.toml to the admin, then "
                f"run `fedwarden apply {path} bulletin.toml` with the file that comes back."
            )
        shown, bulletin = documents.read(path / CHARTER, Charter), Bulletin.read(path / BULLETIN)
        unsigned = all(shown.changes_from(charter) for charter in reversed(bulletin.charters))
        if unsigned or bulletin.admin_key != manifest.admin_key:
            raise SetupError(
                f"the charter {path / CHARTER} does not match the admin's signature: it was edited "
                "or belongs to another federation. Restore it, or have the admin make the change "
                "and run `fedwarden sign`."
            )
        return cls(path, manifest, bulletin)

    def reopen(self) -> Kit:
        """This kit as it is now, with any bulletin that has been applied since."""
        return Kit.open(self.path, self.manifest.role)

    @property
    def charter(self) -> Charter:
        """The newest charter that this kit knows. The ledger says which one is in force."""
        return self.bulletin.charters[-1]

    @property
    def charter_digest(self) -> bytes:
        """The digest of the founding charter, from which the ledger hangs."""
        return amendments.digest(self.bulletin.signed[0])

    @property
    def state(self) -> Path:
        return self.path / "state"

    def chain(self, stored: list[bytes] | None = None) -> Chain:
        """The kit's own ledger, or the `stored` one, verified from the founding charter on."""
        certificates = disk.read_ledger(self.state) if stored is None else stored
        return Chain(self.bulletin.charters[0], self.charter_digest, certificates)

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise SetupError(
                f"cannot read {self.path / name}: {error.strerror}. Run as the kit's owner, "
                "with the whole kit in place."
            ) from None

    def key[Key](self, name: str, kind: type[Key]) -> Key:
        try:
            key = serialization.load_pem_private_key(self.read(name), None)
        except ValueError, TypeError:
            key = None
        if not isinstance(key, kind):
            raise SetupError(f"{self.path / name} is damaged or the wrong kind of key. {_RECOPY}")
        return key

    def identity(self) -> Identity:
        """This client's keys, checked against the roster."""
        name = self.manifest.name
        if name not in self.charter.roster:
            raise SetupError(f"{name} is not on the roster; only the admin can admit it")
        signing = self.key("signing.key", Ed25519PrivateKey)  # type: ignore[type-abstract]
        sealing = self.key("sealing.key", X25519PrivateKey)  # type: ignore[type-abstract]
        held = Member(
            name=name,
            signing_key=signing.public_key().public_bytes_raw().hex(),
            sealing_key=sealing.public_key().public_bytes_raw().hex(),
            tls_key=tls.fingerprint(self.certificate().public_key()),
        )
        if held != self.charter.roster[name]:
            raise SetupError(
                f"the keys in the kit {self.path} are not those that the roster lists for "
                f"{name!r}. {_RECOPY}"
            )
        return Identity(name, signing, sealing)

    def certificate(self) -> x509.Certificate:
        """This party's TLS certificate, checked here because gRPC only says "Socket closed"."""
        path = self.path / "tls.crt"
        key = self.key("tls.key", EllipticCurvePrivateKey)  # type: ignore[type-abstract]
        certificate = tls.issued_by(self.charter.authority, self.read(path.name))
        if not certificate:
            raise SetupError(f"{path} is not a certificate of this federation. {_RECOPY}")
        if certificate.public_key() != key.public_key():
            raise SetupError(f"the certificate {path} does not belong to tls.key. {_RECOPY}")
        if problem := tls.invalid_dates(certificate):
            raise SetupError(
                f"the certificate {path} {problem}. If this host's clock is right, {tls.RENEWAL}."
            )
        return certificate
