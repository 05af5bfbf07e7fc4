"""What the seeded schedules share."""

import logging
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import SimpleNamespace
from unittest.mock import patch

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fedwarden.common.ledger import statements
from support.unprotected import no_encryption


class ViolationError(Exception):
    pass


def require(condition, promise):
    if not condition:
        raise ViolationError(promise)


@lru_cache
def _remembering_key(raw):
    return SimpleNamespace(verify=lru_cache(256)(Ed25519PublicKey.from_public_bytes(raw).verify))


@contextmanager
def quick():
    with ExitStack() as stack:
        stack.enter_context(no_encryption())
        keys = SimpleNamespace(from_public_bytes=_remembering_key)
        stack.enter_context(patch.object(statements, "Ed25519PublicKey", keys))
        logging.disable()
        stack.callback(logging.disable, logging.NOTSET)
        yield
