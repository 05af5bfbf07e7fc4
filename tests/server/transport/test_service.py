"""Who may connect, and what moves."""

import asyncio
import socket

import grpc
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedwarden.client.transport import runner
from fedwarden.common.errors import SetupError, UnreachableError
from fedwarden.common.membership import tls
from fedwarden.common.membership.kit import Kit
from fedwarden.common.protocol.transport import PROTOCOL
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import federation_pb2_grpc as rpc
from fedwarden.server.transport.service import serve
from support import live
from support.kits import coordinator_kit, make_kits
from support.scripted import Scripted, held_model, learners


@pytest.fixture
def waiting(kits):
    """The kits of a federation whose coordinator is listening. It must still finish afterwards."""
    made = kits("abc", run={"rounds": 1})
    parties = live.start(made, {})
    with dial(made["a"]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=60, wait_for_ready=True)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
    yield made
    parties |= {name: live.in_thread(runner.run, made[name], Scripted(name)) for name in made}
    assert not live.finish(parties)


def dial(kit, *pair):
    key, certificate = pair or (kit.read("tls.key"), kit.read("tls.crt"))
    credentials = grpc.ssl_channel_credentials(kit.charter.authority.encode(), key, certificate)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.secure_channel(str(kit.charter.coordinator), credentials, options)


def refusal(channel, charter_digest):
    hello = wire.Up(hello=wire.Hello(charter=charter_digest, protocol=PROTOCOL))
    with channel, pytest.raises(grpc.RpcError) as caught:
        next(rpc.FederationStub(channel).Session(iter([hello]), timeout=30))
    return caught.value.code()


def test_only_roster_certificates_with_the_same_charter_get_in(waiting):
    kit, codes = waiting["a"], grpc.StatusCode
    digest, key = kit.charter_digest, tls.new_key()
    signer = Kit.open(kit.path.parent / "admin", "admin").key(
        "authority.key", EllipticCurvePrivateKey
    )
    # The federation's own authority and a member's name, but not that member's key.
    impostor = tls.Authority(kit.charter.federation, signer).issue("a", key.public_key())
    plain = grpc.insecure_channel(str(kit.charter.coordinator), [("grpc.enable_http_proxy", 0)])
    assert (
        refusal(dial(kit, tls.private_pem(key), tls.pem(impostor)), digest)
        == codes.PERMISSION_DENIED
    )
    assert refusal(dial(kit, None, None), digest) == codes.UNAVAILABLE
    assert refusal(plain, digest) == codes.UNAVAILABLE
    assert refusal(dial(kit), b"another charter") == codes.FAILED_PRECONDITION


def test_a_kit_of_another_federation_is_named_as_the_wrong_kit(waiting, tmp_path):
    address = waiting["a"].charter.coordinator.model_dump()
    other = make_kits(tmp_path / "other", "abc", coordinator=address)
    with pytest.raises(SetupError, match="wrong kit"):
        runner.run(other["a"], Scripted("a"), wait=20)


def test_bytes_that_are_no_message_end_only_that_session(waiting):
    kit = waiting["a"]
    hello = wire.Up(
        hello=wire.Hello(charter=kit.charter_digest, protocol=PROTOCOL)
    ).SerializeToString()
    for messages in ([b"\xff\xff"], [hello, b"\xff\xff"], [hello, bytes(5 << 20)]):
        with dial(kit) as channel:
            call = channel.stream_stream("/fedwarden.proto.v1.Federation/Session")(
                iter(messages), timeout=30
            )
            live.in_thread(list, call).exception()
            assert call.code() != grpc.StatusCode.DEADLINE_EXCEEDED


def test_an_unreachable_coordinator_is_named(kits):
    kit = kits("abc")["a"]
    with pytest.raises(UnreachableError, match=f"{kit.charter.coordinator}: connection refused"):
        runner.run(kit, Scripted("a"), wait=0.3)


def test_a_port_in_use_is_named(kits):
    kit = coordinator_kit(kits("abc"))
    with (
        socket.create_server(("127.0.0.1", kit.charter.coordinator.port)),
        pytest.raises(SetupError, match="in use"),
    ):
        asyncio.run(serve(kit))


def test_a_20_megabyte_update_moves_within_the_default_message_size(kits):
    made = kits("abc", run={"rounds": 1})
    scripted = learners(made, {"size": 1_700_000}, a={"samples": 300})
    assert not live.run(made, scripted)
    models = [held_model(BlobStore(kit.state), kit.chain().history) for kit in made.values()]
    assert len({model.values.tobytes() for model in models}) == 1
    exact = np.average([s.update(1) for s in scripted.values()], axis=0, weights=[3, 1, 1])
    change = models[0].values - scripted["a"].starting_model(reseed=False).values
    assert np.linalg.norm(change - exact) < 1e-4 * np.linalg.norm(exact)
