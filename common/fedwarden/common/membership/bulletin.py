"""The bulletin: every signed charter and every current certificate. It holds nothing secret."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import tomli_w
from pydantic import Field

from fedwarden.common.config import documents
from fedwarden.common.config.charter import Charter, Hex32
from fedwarden.common.config.settings import Table
from fedwarden.common.errors import PeerError, SetupError
from fedwarden.common.ledger import amendments
from fedwarden.proto.v1 import ledger_pb2 as pb

MAX_MEBIBYTES = 32
_HEADER = (
    "# Written and signed by the admin. Install it with `fedwarden apply`; do not edit it.\n\n"
)
_CHARTER_HEADER = """\
# The charter of one fedwarden federation. Every party checks it against the admin's signature.
# To change it, edit the copy beside the admin's kit and run `fedwarden sign`.

"""


class Version(Table):
    charter: str
    signature: Annotated[str, Field(pattern="^[0-9a-f]{128}$")]

    @classmethod
    def of(cls, signed: pb.SignedCharter) -> Version:
        return cls(charter=signed.charter, signature=signed.signature.hex())


class Bulletin(Table):
    """The contents of `bulletin.toml`. Versions come oldest first."""

    format: Literal[1] = 1
    admin_key: Hex32
    certificates: dict[str, str]
    versions: Annotated[tuple[Version, ...], Field(min_length=1)]

    @classmethod
    def read(cls, path: Path) -> Bulletin:
        """Read a bulletin whose every version is signed by the admin that it names."""
        bulletin = documents.read(path, cls, MAX_MEBIBYTES)
        try:
            _ = bulletin.charters
        except PeerError as error:
            raise SetupError(f"{path}: {error}. Get the file again from the admin.") from None
        return bulletin

    @cached_property
    def signed(self) -> list[pb.SignedCharter]:
        return [
            pb.SignedCharter(charter=version.charter, signature=bytes.fromhex(version.signature))
            for version in self.versions
        ]

    @cached_property
    def charters(self) -> list[Charter]:
        charters = [amendments.verify(self.signed[0], self.admin_key)]
        if charters[0].version != 1:
            raise PeerError("the founding charter is missing")
        for signed in self.signed[1:]:
            charters.append(amendments.successor(signed, charters[-1]))
        return charters

    def to_bytes(self) -> bytes:
        return (_HEADER + tomli_w.dumps(self.model_dump(), multiline_strings=True)).encode()


def render(charter: Charter) -> bytes:
    """A charter as `federation.toml`, the copy that people read and edit."""
    tables = charter.model_dump(exclude={"version"})
    return (_CHARTER_HEADER + tomli_w.dumps(tables, multiline_strings=True)).encode()
