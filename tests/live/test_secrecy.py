"""What a real coordinator can see and do, over gRPC with TLS and encryption."""

import base64

import numpy as np
import pytest

from fedwarden.client.shelf import Shelf
from fedwarden.common import storage
from fedwarden.common.effects import Keep
from fedwarden.common.errors import HaltedError
from fedwarden.common.secure_sum import bfv, chunks
from fedwarden.common.secure_sum.channel import group_cipher
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.machine import Coordinator, Received
from support import live
from support.kits import coordinator_kit
from support.scripted import Scripted, held_model, learners


def curious(seen, kept):
    """A coordinator that records every message that it gets, and all that it ever stores."""

    class Curious(Coordinator):
        def handle(self, event, now):
            if isinstance(event, Received):
                seen.append(event)
            for effect in super().handle(event, now):
                if isinstance(effect, Keep):
                    kept.append(effect.content)
                yield effect

    return Curious


def test_the_coordinators_kit_state_logs_and_traffic_hold_no_secret_or_model(kits, caplog):
    caplog.set_level("DEBUG", "fedwarden")
    made, seen, kept = kits("abcd", deadlines={"join": 0.2}), [], []

    class Waits(Scripted):  # Holds round 2 open until d is in, so that d must catch up.
        def train(self, model, round_number, *rest):
            if round_number == 2:
                parties["d"] = live.in_thread(live.runner.run, made["d"], Scripted("d"))
                live.wait_until(lambda: any(event.member == "d" for event in seen))
            return super().train(model, round_number, *rest)

    parties = live.start(
        made, {"a": Waits("a"), "b": Scripted("b"), "c": Scripted("c")}, curious(seen, kept)
    )
    parties["coordinator"].result(120)
    assert not live.finish(parties)
    assert any(event.message.parcel.item.startswith("secret") for event in seen)

    history = made["d"].chain().history
    shelf = Shelf(storage.Vault(made["d"].state), history)
    vectors = [shelf.model(digest).values for digest in history.needed] + [Scripted("a").update(1)]
    secrets = [shelf.secret, *(vector[:6].tobytes() for vector in vectors)]
    files = [path.read_bytes() for path in coordinator_kit(made).path.rglob("*") if path.is_file()]
    traffic = [event.message.SerializeToString() for event in seen]
    everything = b"".join([*files, *kept, *traffic, caplog.text.encode()])
    at_a_client = b"".join(path.read_bytes() for path in made["a"].state.glob("vault/*"))
    assert all(secret in at_a_client for secret in secrets[:-1])
    for secret in secrets:
        for form in (secret, secret.hex().encode(), base64.b64encode(secret)):
            assert form not in everything


def test_one_upload_decrypted_with_a_clients_key_is_unrelated_to_the_update(kits):
    made, seen = kits("abc", run={"rounds": 1}), []
    scripted = learners(made, {"size": chunks.CHUNK_VALUES // 3})
    assert not live.run(made, scripted, curious(seen, []))
    cipher = group_cipher(Shelf(storage.Vault(made["b"].state), made["b"].chain().history).secret)
    uploads = {e.member: e.message.upload.data for e in seen if e.message.upload.sum == wire.UPDATE}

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


@pytest.mark.parametrize("kind", [wire.SCALE, wire.UPDATE])
def test_a_sum_altered_by_the_coordinator_is_refused(kits, caplog, kind):
    class Tampering(Coordinator):
        def handle(self, event, now):
            for effect in super().handle(event, now):
                if isinstance(effect, Keep) and f"sum-{kind}" in effect.name and self.history.round:
                    message = wire.Down.FromString(effect.content)
                    words = np.frombuffer(message.sum.data, "<u8").copy()
                    words[5] += 1 << 12  # Adds one step to one value, without any key.
                    message.sum.data = words.tobytes()
                    effect = Keep(effect.name, message.SerializeToString())
                yield effect

    made = kits("abc", run={"max_failures": 2})
    errors = live.run(made, learners(made), Tampering)
    assert [type(error) for error in errors.values()] == [HaltedError] * 4
    assert "fails its checksum" in caplog.text
    history = made["a"].chain().history
    assert (history.model.round, history.keys_dealt) == (1, 2)
    assert held_model(storage.Vault(made["a"].state), history)
