"""What a real coordinator can see and do, over gRPC with TLS and encryption."""

import base64

import numpy as np
import pytest

from fedwarden.client.protocol.store import ClientStore
from fedwarden.common.protocol.effects import Write
from fedwarden.common.secure_sum import bfv, chunks
from fedwarden.common.secure_sum.adder import add_all, split
from fedwarden.common.secure_sum.channel import group_cipher
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.protocol.machine import Coordinator, Received
from support import live, unprotected
from support.kits import coordinator_kit
from support.scripted import Scripted, learners


def curious(seen, kept):
    """A coordinator that records every message that it gets, and all that it ever stores."""

    class Curious(Coordinator):
        def handle(self, event, now):
            if isinstance(event, Received):
                seen.append(event)
            for effect in super().handle(event, now):
                if isinstance(effect, Write):
                    kept.append(effect.content)
                yield effect

    return Curious


def readings(data):
    """Every way in which `data` could hold an update or a sum as plain numbers, without a key."""
    for dtype in ("<f4", "<f8", "<i4", "<i8"):
        yield np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)
    if len(data) >= 8 * chunks.SLOTS:
        yield chunks.unpack(np.frombuffer(data, "<i8", chunks.SLOTS))


def shows(data, vector):
    """Whether some reading of `data` follows `vector`, at whatever scale."""
    candidates = (numbers[: len(vector)] for numbers in readings(data))
    ranked = (np.argsort(np.argsort(c)) for c in candidates if len(c) == len(vector))
    return any(abs(np.corrcoef(ranks, vector)[0, 1]) > 0.2 for ranks in ranked)


def leaks(kits, caplog):
    """Run a federation in which d catches up, and list what its coordinator could read."""
    caplog.set_level("DEBUG", "fedwarden")
    made, seen, kept = kits("abcd", run={"absences": "skip"}, deadlines={"join": 0.2}), [], []

    class Waits(Scripted):  # Holds round 2 open until d is in, so that d must catch up.
        def train(self, model, round_number, *rest):
            if round_number == 2:
                parties["d"] = live.in_thread(live.runner.run, made["d"], scripted["d"])
                live.wait_until(lambda: any(event.member == "d" for event in seen))
            return super().train(model, round_number, *rest)

    scripted = learners(made, {"size": 1000}) | {"a": Waits("a", size=1000)}
    parties = live.start(made, {name: scripted[name] for name in "abc"}, curious(seen, kept))
    parties["coordinator"].result(120)
    assert not live.finish(parties)
    assert any(event.message.parcel.item.startswith("secret") for event in seen)

    history = made["d"].chain().history
    store = ClientStore(BlobStore(made["d"].state), history)
    updates = {name: scripted[name].update(1) for name in "abc"}
    stored = {
        "the group secret": [store.secret],
        "a model": [store.model(digest).values[:6].tobytes() for digest in history.needed],
    }
    at_a_client = b"".join(path.read_bytes() for path in made["a"].state.glob("vault/*"))
    assert all(form in at_a_client for forms in stored.values() for form in forms)

    files = [path.read_bytes() for path in coordinator_kit(made).path.rglob("*") if path.is_file()]
    traffic = [event.message.SerializeToString() for event in seen]
    everything = b"".join([*files, *kept, *traffic, caplog.text.encode()])
    found = {
        what
        for what, forms in (stored | {"an update": [updates["a"][:6].tobytes()]}).items()
        for form in forms
        if any(text in everything for text in (form, form.hex().encode(), base64.b64encode(form)))
    }
    # Uploads are fixed-point integers, which no search for an update's own bytes would find.
    round_1 = [e for e in seen if e.message.parent == made["d"].chain().heads[3]]
    uploads = {e.member: e.message.piece for e in round_1 if e.message.piece.vector == wire.UPDATE}
    assert uploads.keys() == updates.keys()
    if any(shows(uploads[name].data, updates[name]) for name in updates):
        found.add("an update")
    if shows(add_all(split(upload.data) for upload in uploads.values()), sum(updates.values())):
        found.add("the sum")
    return found


def test_the_coordinators_kit_state_logs_and_traffic_hold_no_secret_or_model(kits, caplog):
    assert leaks(kits, caplog) == set()


def test_with_encryption_off_that_search_finds_the_sum(kits, caplog):
    with unprotected.no_encryption():
        assert leaks(kits, caplog) == {"the sum"}


def test_with_masks_off_too_that_search_finds_each_update(kits, caplog):
    with unprotected.no_encryption(), unprotected.no_masks():
        assert leaks(kits, caplog) == {"the sum", "an update"}


def test_with_sealing_off_that_search_finds_the_secret_and_the_model(kits, caplog):
    with unprotected.no_sealing():
        assert leaks(kits, caplog) == {"the group secret", "a model"}


def test_one_upload_decrypted_with_a_clients_key_is_unrelated_to_the_update(kits):
    made, seen = kits("abc", run={"rounds": 1}), []
    scripted = learners(made, {"size": chunks.CHUNK_VALUES // 3})
    assert not live.run(made, scripted, curious(seen, []))
    cipher = group_cipher(ClientStore(BlobStore(made["b"].state), made["b"].chain().history).secret)
    uploads = {
        e.member: e.message.piece.data for e in seen if e.message.piece.vector == wire.UPDATE
    }

    def correlation(names):
        total = bfv.Total()
        for name in names:
            total.add(uploads[name])
        opened = chunks.unpack(cipher.decrypt(total.to_bytes())[: chunks.SLOTS])
        update = sum(scripted[name].update(1) for name in names)
        return np.corrcoef(opened[: len(update)], update)[0, 1]

    assert correlation("abc") > 0.999  # The key is the right one.
    assert abs(correlation("a")) < 0.05
    assert abs(correlation("ac")) < 0.05


def test_a_sum_altered_by_the_coordinator_is_refused_and_repeated_out_of_its_reach(kits, caplog):
    class Tampering(Coordinator):
        def handle(self, event, now):
            for effect in super().handle(event, now):
                if isinstance(effect, Write) and "-sum-" in effect.name and self.history.round:
                    message = wire.Down.FromString(effect.content)
                    words = np.frombuffer(message.piece.data, "<u8").copy()
                    words[5] += 1 << 12  # Adds one unit to one value, without any key.
                    message.piece.data = words.tobytes()
                    effect = Write(effect.name, message.SerializeToString())
                yield effect

    made = kits("abc")
    scripted = learners(made)
    assert not live.run(made, scripted, Tampering)
    assert "fails its checksum" in caplog.text
    history = made["a"].chain().history
    assert (history.keys_dealt, history.members.convicted) == (2, [])
    exact = sum(np.mean([site.update(n) for site in scripted.values()], axis=0) for n in (1, 2, 3))
    change = live.final_model(made["a"]).values - scripted["a"].starting_model(reseed=False).values
    assert change == pytest.approx(exact, abs=1e-6)
