"""The charter: the roster and settings of one federation, signed by its admin."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedwarden.common.config.settings import (
    Count,
    Deadlines,
    Defence,
    Images,
    Run,
    Screening,
    Table,
    Training,
)
from fedwarden.common.limits import MAX_SAMPLES

MAX_MEMBERS = 127  # The secure sum has room for this many members' noise and rounding.
RESERVED_NAMES = ("admin", "coordinator", "federation.toml", "bulletin.toml")


def _member_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w[\w.-]{0,31}", name) or name.casefold() in RESERVED_NAMES:
        raise ValueError(
            f"{name!r} cannot name a client; use up to 32 letters, digits, dots and dashes, "
            "and not 'admin' or 'coordinator'"
        )
    return name


def _host(host: str) -> str:
    if host in ("0.0.0.0", "::") or not re.fullmatch(r"[A-Za-z0-9_.-]+|[0-9A-Fa-f]*:.*:.*", host):
        raise ValueError(f"clients cannot dial {host!r}; give a host name or an IP address alone")
    return host


Name = Annotated[str, AfterValidator(_member_name)]
Host = Annotated[str, AfterValidator(_host)]
Hex32 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Address(Table):
    """Where clients reach the coordinator."""

    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8470
    aliases: tuple[Host, ...] = ()  # Other names in its certificate.

    @property
    def names(self) -> tuple[str, ...]:
        return self.host, *self.aliases

    @property
    def loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", self.host))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Member(Table):
    """One client's public keys: Ed25519, X25519, and the SHA-256 of its TLS public key."""

    name: Name
    signing_key: Hex32
    sealing_key: Hex32
    tls_key: Hex32


class Charter(Table):
    """The contents of `federation.toml`."""

    format: Literal[1] = 1
    federation: str
    version: Count = 1
    admin_key: Hex32
    authority: str
    coordinator: Address = Address()
    run: Run = Run()
    training: Training = Training()
    defence: Defence = Defence()
    screening: Screening = Screening()
    images: Images = Images()
    deadlines: Deadlines = Deadlines()
    excused: tuple[Name, ...] = ()
    vouched: dict[Name, Annotated[int, Field(ge=1, le=MAX_SAMPLES)]] = Field(default_factory=dict)
    members: tuple[Member, ...]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        size, run = len(self.members), self.run
        if not 3 <= size <= MAX_MEMBERS:
            raise ValueError(f"a federation needs 3 to {MAX_MEMBERS} clients, not {size}")
        for field in Member.model_fields:
            counts = Counter(getattr(member, field).casefold() for member in self.members)
            if repeated := [value for value, count in counts.items() if count > 1]:
                raise ValueError(
                    f"two clients have the {field} {repeated[0]!r}; each needs its own"
                )
        if strangers := {*self.excused, *self.vouched} - self.roster.keys():
            raise ValueError(f"{min(strangers)!r} is not on the roster: {', '.join(self.roster)}")
        size -= len(set(self.excused))
        if not run.min_cohort <= (run.cohort or size) <= size:
            raise ValueError(
                f"a cohort of {run.cohort or size} must lie between run.min_cohort "
                f"({run.min_cohort}) and the number of clients who take part ({size})"
            )
        honest = 2 if run.waits and not run.cohort else 1
        if size < self.dishonest + honest:
            raise ValueError(
                f"the {size} members who would take part are too few beside the "
                f"{self.dishonest} who may be dishonest. Use `fedwarden remove` for a site that "
                f"has left, or first run `fedwarden sign DIR --set run.dishonest={size - honest}`"
            )
        screening = self.screening
        if screening.when == "after_backdoor" and (
            screening.rule == "off" or not self.defence.audits
        ):
            raise ValueError('screening.when = "after_backdoor" needs a rule, and the audit on')
        return self

    @property
    def dishonest(self) -> int:
        """How many members may lie. Excusing one does not lower it: that one may be honest."""
        most = (len(self.members) - 1) // 2
        return most if self.run.dishonest < 0 else min(most, self.run.dishonest)

    def changes_from(self, old: Charter) -> list[str]:
        """In words, all that differs other than the version."""
        changes = [f"remove {name}" for name in old.roster if name not in self.roster] + [
            f"{'new keys for' if name in old.roster else 'admit'} {name}"
            for name, member in self.roster.items()
            if member != old.roster.get(name)
        ]
        before, after = (
            dict(_flat(c.model_dump(exclude={"version", "members"}))) for c in (old, self)
        )
        changes += [f"{key} is unset" for key in before if key not in after]
        return changes + [f"{key} = {after[key]}" for key in after if after[key] != before.get(key)]

    def staying(self, old: Charter) -> set[str]:
        """Those of the `old` roster who take part under this charter, with the same keys."""
        return {m.name for m in self.members if m in old.members and m.name not in self.excused}

    @cached_property
    def roster(self) -> dict[str, Member]:
        return {member.name: member for member in self.members}


def _flat(tables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tables.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value
