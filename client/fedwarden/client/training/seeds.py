"""torch's random numbers: repeatable by anyone, or known to this site alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedwarden.common.secure_sum.keystream import Keystream

# The CPU generator is a Mersenne Twister. Its saved state holds the 624 words, each in 8 bytes,
# after the seed and three counters.
_WORDS = 624
_WORD_BYTES = slice(24, 24 + 8 * _WORDS)


@contextmanager
def seeded(device: torch.device, *parts: object) -> Iterator[None]:
    """Seed every device from `parts`, and afterwards restore the CPU's and `device`'s state."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    with torch.random.fork_rng(gpus):
        torch.manual_seed(int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7]))
        yield


@contextmanager
def privately_seeded(device: torch.device, secret: bytes) -> Iterator[None]:
    """As `seeded`, with numbers that cannot be worked out without `secret`."""
    with seeded(device, secret):
        # `manual_seed` gives the CPU only 32 bits, and another party could try them all.
        words = Keystream(secret, b"torch generator").take(_WORDS) & 0xFFFFFFFF
        state = torch.get_rng_state()
        state[_WORD_BYTES] = torch.from_numpy(words.view(np.uint8))
        torch.set_rng_state(state)
        yield
