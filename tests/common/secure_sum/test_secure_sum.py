import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum import bfv, chunks
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.common.secure_sum.channel import Channel, ChecksumError, group_cipher
from fedwarden.common.secure_sum.masks import Masks, Pair

SECRET = bytes(range(32))


def uploads(vectors, context=b"sum"):
    keys = {name: X25519PrivateKey.generate() for name in vectors}
    public = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}
    channel = Channel(SECRET, context, list(vectors), len(vectors["0"]))

    def masks(name):
        return Masks(Pair.of(name, keys[name], n, key) for n, key in public.items() if n != name)

    return {n: list(channel.upload(n, v, masks(n))) for n, v in vectors.items()}


def add(uploaded, length):
    adder = Adder(uploaded, length)
    added = [adder.add(name, *item) for name in uploaded for item in enumerate(uploaded[name])]
    return list(filter(None, added))


def read(pieces, members, length, context=b"sum", secret=SECRET):
    channel = Channel(secret, context, list(members), length)
    for index, piece in enumerate(pieces):
        channel.read(index, piece)
    return channel.total


def random_vectors(members, length):
    rng, limit = np.random.default_rng(length), 2**22 // members
    return {str(n): rng.integers(-limit, limit, length, np.int32) for n in range(members)}


@pytest.mark.parametrize(
    "length", [1, *(chunks.CHUNK_VALUES + n for n in (-1, 0, 1)), chunks.PIECE_VALUES + 1]
)
def test_the_sum_is_exact_at_every_boundary(length):
    vectors = random_vectors(3, length)
    assert (read(add(uploads(vectors), length), vectors, length) == sum(vectors.values())).all()


def test_the_largest_cohort_can_fill_the_whole_range():
    extreme = np.resize(np.array([1, 1, -1], np.int32), chunks.CHUNK_VALUES) * (2**22 // 127 + 1)
    vectors = dict.fromkeys(map(str, range(127)), extreme)
    assert (read(add(uploads(vectors), len(extreme)), vectors, len(extreme)) == 127 * extreme).all()


@given(st.integers(-(2**23), 2**23 - 1), st.integers(-(2**23), 2**23 - 1))
def test_lanes_survive_reduction(low, high):
    values = np.repeat([low, high], chunks.SLOTS)
    assert (chunks.unpack(chunks.pack(values) % 2**bfv.PLAIN_BITS) == values).all()


def test_a_sum_that_is_not_the_cohorts_is_refused():
    length = 2 * chunks.CHUNK_VALUES
    vectors = random_vectors(3, length)
    uploaded = uploads(vectors)
    (honest,) = add(uploaded, length)
    forgeries = {
        "a member left out": add({name: uploaded[name] for name in "01"}, length),
        "doubled": add({name + copy: uploaded[name] for name in uploaded for copy in "xy"}, length),
        "another round's": add(uploads(vectors, b"earlier"), length),
        "chunks swapped": [honest[bfv.SUM_BYTES :] + honest[: bfv.SUM_BYTES]],
        "cut short": [honest[:-1]],
        "zeros": [bytes(len(honest))],
        "beyond the modulus": [b"\xff" * len(honest)],
    }
    for forged in forgeries.values():
        with pytest.raises(ChecksumError):
            read(forged, vectors, length)
    with pytest.raises(ChecksumError):
        read([honest], vectors, length, secret=bytes(32))


@given(st.integers(0, bfv.DEGREE - 1), st.integers(13, 58))
def test_any_change_above_the_noise_is_refused(coefficient, bit):
    vectors = random_vectors(3, 10)
    words = np.frombuffer(add(uploads(vectors), 10)[0], "<u8").copy()
    words[coefficient] ^= np.uint64(1 << bit)
    with pytest.raises(ChecksumError):
        read([words.tobytes()], vectors, 10)


def test_encryption_never_repeats_its_randomness():
    zeros = np.zeros(bfv.DEGREE, np.int64)
    ciphers = [bfv.Cipher(bytes(64)), bfv.Cipher(bytes(64))]
    assert len({cipher.encrypt(zeros)[-bfv.SEED_BYTES :] for cipher in ciphers * 2}) == 4


def test_zeros_decrypt_to_full_length():
    total = bfv.Total()
    total.add(group_cipher(SECRET).encrypt(np.zeros(bfv.DEGREE, np.int64)))
    assert group_cipher(SECRET).decrypt(total.to_bytes()).tolist() == [0] * bfv.DEGREE


@pytest.mark.parametrize("junk", [b"", b"abc", b"\x80\x04K\x01.", b"\xff" * 2 * bfv.FRESH_BYTES])
def test_a_malformed_piece_leaves_the_sum_untouched(junk):
    length = chunks.CHUNK_VALUES + 1
    vectors = random_vectors(3, length)
    uploaded, adder = uploads(vectors), Adder(vectors, length)
    for name, (piece,) in uploaded.items():
        for bad in (junk, piece[: bfv.FRESH_BYTES] + junk[: bfv.FRESH_BYTES]):
            with pytest.raises(PeerError):
                adder.add(name, 0, bad)
        total = adder.add(name, 0, piece)
        assert adder.add(name, 0, piece) is None
    assert (read([total], vectors, length) == sum(vectors.values())).all()


def test_a_predictable_mask_key_is_refused():
    with pytest.raises(PeerError):
        Pair.of("a", X25519PrivateKey.generate(), "b", bytes(32))


def test_the_key_is_the_keystreams_on_every_platform_and_not_seals_own():
    key = bfv.ternary_key(bytes(64))
    assert np.bincount(key + 1).tolist() == [2713, 2795, 2684]
    # The ciphertext (0, q / t) decrypts to the key itself.
    polynomials = np.zeros(2 * bfv.DEGREE, "<u8")
    polynomials[bfv.DEGREE] = round(bfv._MODULUS[0].value() / 2**bfv.PLAIN_BITS)
    assert (bfv.Cipher(bytes(64)).decrypt(polynomials.tobytes()) == key % 2**bfv.PLAIN_BITS).all()
