"""BFV on TenSEAL's SEAL bindings, over a fixed-length wire.

SEAL's parsers crash or allocate without bound on hostile input, so only coefficients and seeds
travel. Their length and range are checked here, and every header that SEAL reads is written here.
Values sit straight in the plaintext's coefficients: sums need no batching.
"""

import os
import struct
import tempfile
import threading
from compression import zstd
from typing import Any

import numpy as np
import tenseal.sealapi as seal
from numpy.typing import NDArray

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum.keystream import Keystream

DEGREE = (
    8192  # Coefficients in a ciphertext. With one 60-bit modulus, SEAL rates it 256-bit secure.
)
PLAIN_BITS = 48  # The other 12 bits of the modulus hold the noise of a sum of 127.
SEED_BYTES = 64
FRESH_BYTES = 8 * DEGREE + SEED_BYTES  # One polynomial, and the seed of the other.
SUM_BYTES = 16 * DEGREE
_HEADER_BYTES = 16
_MODULUS = seal.CoeffModulus.Create(DEGREE, [60])

Bytes = bytes | memoryview


def _context() -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(_MODULUS)
    parameters.set_plain_modulus(1 << PLAIN_BITS)
    context = seal.SEALContext(parameters, False, seal.SEC_LEVEL_TYPE.TC256)
    if not context.parameters_set():  # The constructor does not raise.
        raise RuntimeError(context.parameters_error_message())
    return context


def _header(length: int) -> bytes:
    header = seal.Serialization.SEALHeader()
    version = header.version_major, header.version_minor
    return struct.pack(
        "<HBBBBHQ", header.magic, _HEADER_BYTES, *version, 0, 0, _HEADER_BYTES + length
    )


def _frame(metadata: bytes, words: int, tail: int = 0) -> bytes:
    """What precedes `words` coefficients in an uncompressed SEAL object."""
    body = metadata + _header(8 + 8 * words) + struct.pack("<Q", words)
    return _header(len(body) + 8 * words + tail) + body


class _Wire:
    """Moves coefficients in and out of SEAL objects, which load and save only by path."""

    def __init__(self) -> None:
        # SEAL allocates megabytes for each save. Once glibc has freed a block of this size, it
        # reuses smaller ones, and no longer asks the kernel for fresh pages every time.
        bytes(16 << 20)
        self.context = _context()
        self.evaluator = seal.Evaluator(self.context)
        ciphertext = struct.pack("<4QB3QdQ", *self.context.first_parms_id(), 0, 2, DEGREE, 1, 1, 1)
        self.generator = _header(1 + SEED_BYTES) + b"\x01"  # Blake2xb
        self.fresh = _frame(ciphertext, DEGREE, len(self.generator) + SEED_BYTES)
        self.summed = _frame(ciphertext, 2 * DEGREE)
        self.plain = _frame(struct.pack("<5Qd", 0, 0, 0, 0, DEGREE, 1), DEGREE)
        # A file without a name: in memory on Linux, so that no plaintext touches a disk.
        if hasattr(os, "memfd_create"):
            self._file = os.fdopen(os.memfd_create("seal"), "r+b", buffering=0)
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._path = f"/dev/fd/{self._file.fileno()}"

    def load(self, target: Any, *parts: Bytes) -> Any:
        os.pwrite(self._file.fileno(), b"".join(parts), 0)
        self._file.seek(0)
        target.load(self.context, self._path)
        return target

    def plaintext(self, coefficients: NDArray[np.int64]) -> Any:
        reduced = (coefficients & ((1 << PLAIN_BITS) - 1)).astype("<i8", copy=False)
        return self.load(seal.Plaintext(), self.plain, reduced.data)

    def secret_key(self, coefficients: NDArray[np.int64]) -> Any:
        """SEAL stores a key as a plaintext in NTT form."""
        plain = self.plaintext(coefficients)
        self.evaluator.transform_to_ntt_inplace(plain, self.context.key_parms_id())
        self._file.seek(0)
        plain.save(self._path)
        return self.load(seal.SecretKey())

    def dump(self, source: Any, frame: bytes) -> bytes:
        """The bytes that follow `frame` when SEAL saves `source`."""
        self._file.seek(0)
        source.save(self._path)
        saved = os.pread(self._file.fileno(), 2 * SUM_BYTES, _HEADER_BYTES)
        return zstd.ZstdDecompressor().decompress(saved)[len(frame) - _HEADER_BYTES :]


_threads = threading.local()


def _wire() -> _Wire:
    if not hasattr(_threads, "wire"):
        _threads.wire = _Wire()
    wire: _Wire = _threads.wire
    return wire


def _check(data: Bytes, length: int, words: int) -> None:
    if len(data) != length:
        raise PeerError(f"a ciphertext has {len(data)} bytes instead of {length}")
    if np.frombuffer(data, "<u8", words).max() >= _MODULUS[0].value():
        raise PeerError("a ciphertext has a coefficient beyond the modulus")


def check_fresh(data: Bytes) -> None:
    """Refuse anything but the output of `Cipher.encrypt`."""
    _check(data, FRESH_BYTES, DEGREE)


def ternary_key(seed: bytes) -> NDArray[np.int64]:
    """The secret key's coefficients, each -1, 0 or 1.

    SEAL's own sampler depends on the C++ library, and a site with another key would be convicted.
    """
    words = Keystream(seed, b"bfv key").take(DEGREE).view("<u8")
    return np.asarray(words % 3, np.int64) - 1


class Cipher:
    """Symmetric BFV under the key that a 64-byte seed gives."""

    def __init__(self, seed: bytes) -> None:
        key = _wire().secret_key(ternary_key(seed))
        self._encryptor = seal.Encryptor(_wire().context, key)
        self._decryptor = seal.Decryptor(_wire().context, key)

    def encrypt(self, coefficients: NDArray[np.int64]) -> bytes:
        """Encrypt `DEGREE` integers, taken modulo 2**PLAIN_BITS."""
        wire = _wire()
        ciphertext = self._encryptor.encrypt_symmetric(wire.plaintext(coefficients))
        body = wire.dump(ciphertext, wire.fresh)
        if body[8 * DEGREE : -SEED_BYTES] != wire.generator:
            raise RuntimeError("SEAL's serialisation has changed; install the pinned TenSEAL")
        return body[: 8 * DEGREE] + body[-SEED_BYTES:]

    def decrypt(self, data: Bytes) -> NDArray[np.int64]:
        """Decrypt the output of `Total.to_bytes`. A wrong key gives noise, not an error."""
        wire, plain = _wire(), seal.Plaintext()
        _check(data, SUM_BYTES, 2 * DEGREE)
        self._decryptor.decrypt(wire.load(seal.Ciphertext(), wire.summed, data), plain)
        plain.resize(DEGREE)  # SEAL drops leading zeros.
        return np.frombuffer(wire.dump(plain, wire.plain), "<i8")


class Total:
    """A running sum of ciphertexts. It needs no key."""

    def __init__(self) -> None:
        self._sum: Any = None

    def add(self, data: Bytes) -> None:
        wire = _wire()
        check_fresh(data)
        parts = wire.fresh, data[:-SEED_BYTES], wire.generator, data[-SEED_BYTES:]
        ciphertext = wire.load(seal.Ciphertext(), *parts)
        if self._sum is None:
            self._sum = ciphertext
        else:
            wire.evaluator.add_inplace(self._sum, ciphertext)

    def to_bytes(self) -> bytes:
        return _wire().dump(self._sum, _wire().summed)
