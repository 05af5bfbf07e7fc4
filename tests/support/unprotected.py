"""Ways to switch one protection off, for tests that must notice when it is missing."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from fedwarden.common.membership import identity
from fedwarden.common.secure_sum import bfv, channel
from fedwarden.common.secure_sum.masks import Masks

_LOW_BITS = (1 << bfv.PLAIN_BITS) - 1


class _PlainTotal:
    values = 0

    def add(self, data):
        self.values = (self.values + np.frombuffer(data, "<i8", bfv.DEGREE)) & _LOW_BITS

    def to_bytes(self):
        return self.values.tobytes().ljust(bfv.SUM_BYTES, b"\0")


@contextmanager
def no_encryption():
    """Plaintexts travel in place of ciphertexts, at the same lengths."""
    cipher = SimpleNamespace(
        encrypt=lambda slots: (slots & _LOW_BITS).tobytes().ljust(bfv.FRESH_BYTES, b"\0"),
        decrypt=lambda data: np.frombuffer(data, "<i8", bfv.DEGREE),
    )
    with (
        patch.object(channel, "group_cipher", lambda _: cipher),
        patch.object(bfv, "Total", _PlainTotal),
    ):
        yield


def no_masks():
    return patch.object(Masks, "stream", lambda *_: lambda count: np.zeros(count, np.int64))


def no_sealing():
    def unchanged(content, *_, **__):
        return content

    return patch.object(identity, "_SUITE", SimpleNamespace(encrypt=unchanged, decrypt=unchanged))
