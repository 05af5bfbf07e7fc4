"""Founding a federation: keys, the signed charter, and one kit for each party."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwarden.common.config import documents
from fedwarden.common.config.charter import Charter
from fedwarden.common.ledger import amendments
from fedwarden.common.membership import tls
from fedwarden.common.membership.bulletin import Bulletin, Version, render
from fedwarden.common.membership.governing import issue, publish
from fedwarden.common.membership.joining import Keys, Request
from fedwarden.common.membership.kit import CHARTER, WEIGHTS, Manifest
from fedwarden.common.storage.files import require_empty, write_private


def found(
    folder: Path,
    clients: Sequence[str],
    settings: Mapping[str, Any],
    requests: Sequence[Request] = (),
    weights: bytes = b"",
) -> Charter:
    """Write the charter and the kits into `folder`.

    Args:
        clients: Those whose keys and kits are made here.
        settings: Charter tables that replace defaults, such as `{"run": {"rounds": 5}}`.
        requests: From sites that made their own keys.
        weights: A safetensors file to start from.
    """
    require_empty(folder)
    authority = tls.Authority(secrets.token_hex(16), tls.new_key())
    admin, server = Ed25519PrivateKey.generate(), tls.new_key()
    keys = [Keys(name) for name in clients]
    requests = [*(made.request for made in keys), *requests]
    tables = {
        **settings,
        "federation": authority.federation,
        "admin_key": admin.public_key().public_bytes_raw().hex(),
        "authority": tls.pem(authority.root()).decode(),
        "members": [request.member for request in requests],
    }
    if weights:
        tables["run"] = {**tables.get("run", {}), "weights": hashlib.sha256(weights).hexdigest()}
    charter = documents.validate(tables, Charter, "charter")

    Manifest(role="admin", name="admin").write(
        folder / "admin", admin=admin, authority=authority.key
    )
    Manifest(role="coordinator", name="coordinator").write(folder / "coordinator", tls=server)
    for made in keys:
        made.write(folder / made.request.name)
        if weights:
            write_private(folder / made.request.name / WEIGHTS, weights)
    public = {"coordinator": server.public_key()} | {r.name: r.tls for r in requests}
    bulletin = Bulletin(
        admin_key=charter.admin_key,
        certificates={name: issue(authority, charter, name, key) for name, key in public.items()},
        versions=(Version.of(amendments.sign(charter, admin)),),
    )
    write_private(folder / CHARTER, render(charter))
    publish(folder, bulletin)
    return charter
