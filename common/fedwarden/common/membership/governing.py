"""The admin's side of membership: each change is a new signed charter, published in a bulletin."""

from collections.abc import Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes as PublicKey

from fedwarden.common.config import documents
from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import amendments
from fedwarden.common.membership import tls
from fedwarden.common.membership.bulletin import Bulletin, Version, render
from fedwarden.common.membership.joining import Request, install
from fedwarden.common.membership.kit import BULLETIN, CHARTER, MANIFEST, Kit, Manifest
from fedwarden.common.storage.files import write_private


def issue(
    authority: tls.Authority,
    charter: Charter,
    name: str,
    key: PublicKey,
    lifetime: timedelta = tls.LIFETIME,
) -> str:
    hosts = charter.coordinator.names if name == "coordinator" else ()
    return tls.pem(authority.issue(name, key, hosts=hosts, lifetime=lifetime)).decode()


def publish(folder: Path, bulletin: Bulletin) -> None:
    """Write the bulletin into `folder`, and install it in this federation's kits there."""
    install(folder / "admin", bulletin)  # First, so that no version is ever signed twice.
    write_private(folder / BULLETIN, bulletin.to_bytes())
    for kit in sorted(manifest.parent for manifest in folder.glob(f"*/{MANIFEST}")):
        manifest = Manifest.read(kit)
        newcomer = not manifest.admin_key and manifest.name in bulletin.certificates
        if manifest.role != "admin" and (newcomer or manifest.admin_key == bulletin.admin_key):
            install(kit, bulletin)


class Admin:
    """Works on the folder that `fedwarden init` wrote. Each change returns what it did, in words.

    Attributes:
        draft: The tables of the folder's `federation.toml`, which the next change signs.
    """

    def __init__(self, folder: Path) -> None:
        if not (folder / "admin").is_dir():
            raise SetupError(f"{folder} has no admin kit; give the folder that `init` wrote")
        self._folder, self.kit = folder, Kit.open(folder / "admin", "admin")
        self._written = documents.read(folder / CHARTER, Charter)
        self.draft: dict[str, Any] = self._written.model_dump()
        key = self.kit.key("authority.key", EllipticCurvePrivateKey)  # type: ignore[type-abstract]
        self._authority = tls.Authority(self.kit.charter.federation, key)
        self._issued = dict(self.kit.bulletin.certificates)

    def admit(self, request: Request) -> list[str]:
        """Add a member, or give an existing one new keys."""
        members = {member["name"]: member for member in self.draft["members"]}
        self.draft["members"] = list((members | {request.name: request.member}).values())
        return self.sign({request.name: request.tls})

    def remove(self, name: str) -> list[str]:
        if name not in self._written.roster:
            raise SetupError(f"{name!r} is not on the roster: {', '.join(self._written.roster)}")
        if len(self._written.members) <= (fewest := self._written.run.min_cohort):
            raise SetupError(
                f"a sum needs {fewest} members (run.min_cohort, at least 3), so {name} cannot go "
                "yet. Admit another site first."
            )
        self.draft["members"] = [m for m in self.draft["members"] if m["name"] != name]
        self.draft["excused"] = [other for other in self.draft["excused"] if other != name]
        self.draft["vouched"].pop(name, None)
        return self.sign()

    def excuse(self, names: Collection[str], *, excused: bool = True) -> list[str]:
        """Let the run go on without these members, or have them take part again."""
        if strangers := set(names) - self._written.roster.keys():
            roster = ", ".join(self._written.roster)
            raise SetupError(f"{min(strangers)!r} is not on the roster: {roster}")
        before = set(self.draft["excused"])
        after = before.union(names) if excused else before.difference(names)
        if len(self._written.members) - len(after) < (fewest := self._written.run.min_cohort):
            raise SetupError(
                f"a sum needs {fewest} members (run.min_cohort, at least 3), so the run cannot do "
                f"without {', '.join(names)}. Admit another site first."
            )
        self.draft["excused"] = [name for name in self._written.roster if name in after]
        return self.sign()

    def vouch(self, name: str, samples: int) -> list[str]:
        """Set the number of samples that count for a member, whatever it claims."""
        self.draft["vouched"][name] = samples
        return self.sign()

    def renew(self, lifetime: timedelta = tls.LIFETIME) -> None:
        """Issue every certificate again, for the same keys."""
        for name in self._issued:
            self._issued[name] = issue(
                self._authority, self.kit.charter, name, self._key(name), lifetime
            )
        self._publish()

    def sign(self, newcomers: Mapping[str, PublicKey] | None = None) -> list[str]:
        old = self.kit.charter
        tables = self.draft | {"version": old.version + 1}
        new = documents.validate(tables, Charter, str(self._folder / CHARTER))
        if not (changes := new.changes_from(old)):
            self._publish()
            return []
        fresh = dict(newcomers or {})
        if new.coordinator.names != old.coordinator.names:
            fresh["coordinator"] = self._key("coordinator")
        self._issued |= {
            name: issue(self._authority, new, name, key) for name, key in fresh.items()
        }
        self._check(old, new)
        self._issued = {name: self._issued[name] for name in ("coordinator", *new.roster)}
        if new.changes_from(self._written):  # Otherwise the admin's own comments stay.
            write_private(self._folder / CHARTER, render(new))
        key = self.kit.key("admin.key", Ed25519PrivateKey)  # type: ignore[type-abstract]
        self._publish(Version.of(amendments.sign(new, key)))
        return changes

    def _check(self, old: Charter, new: Charter) -> None:
        for field in amendments.PERMANENT:
            if getattr(old, field) != getattr(new, field):
                raise SetupError(f"{field} cannot change; restore it from admin/{CHARTER}")
        for name, member in new.roster.items():
            if name not in self._issued or member.tls_key != tls.fingerprint(self._key(name)):
                raise SetupError(f"{name} has no certificate; add members with `fedwarden admit`")
        if old.images.model and new.images != old.images:
            raise SetupError(
                "[images] cannot change, since sites would then train one model on different "
                f"labels or inputs. Restore it from admin/{CHARTER}, or found a new federation."
            )
        present = old.staying(old)
        needed, staying = len(present) // 2 + 1, present & new.staying(old)
        if len(staying) < needed:
            raise SetupError(
                f"{needed} of the present members must certify the new charter, and only "
                f"{len(staying)} would stay. Remove members one at a time."
            )

    def _key(self, name: str) -> PublicKey:
        return x509.load_pem_x509_certificate(self._issued[name].encode()).public_key()

    def _publish(self, *added: Version) -> None:
        old = self.kit.bulletin
        versions = (*old.versions, *added)
        publish(
            self._folder,
            Bulletin(admin_key=old.admin_key, certificates=self._issued, versions=versions),
        )
        self.kit = self.kit.reopen()
