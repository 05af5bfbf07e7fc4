"""Bad networks, made by a relay on loopback. Keepalives run 40 times as fast as in the product."""

import asyncio
import time

import grpc
import pytest

from fedwarden.client.transport import link, runner
from fedwarden.common.config.charter import Address
from fedwarden.common.protocol.transport import PROTOCOL
from fedwarden.lab.local.processes import free_port
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import federation_pb2_grpc as rpc
from fedwarden.server.transport import access_control, service
from support import live
from support.scripted import Scripted


@pytest.fixture(autouse=True)
def quick_keepalives(monkeypatch):
    for module, name in ((link, "CLIENT_OPTIONS"), (service, "SERVER_OPTIONS")):
        scaled = [(k, v // 40 if k.endswith("_ms") else v) for k, v in getattr(module, name)]
        monkeypatch.setattr(module, name, scaled)
    monkeypatch.setattr(service, "HEARTBEAT_SECONDS", 1000)  # So that pings alone keep it open.


class Relay:
    """Stops forwarding, without closing, once a connection is idle or has carried `limit` bytes."""

    def __init__(self, port, idle=1000, limit=float("inf")):
        self.address, self.connections = Address(port=free_port()), 0
        self._port, self._idle, self._limit = port, idle, limit
        live.in_thread(asyncio.run, self._serve())

    async def _serve(self):
        server = await asyncio.start_server(self._connect, "127.0.0.1", self.address.port)
        await server.serve_forever()

    async def _connect(self, reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        except OSError:
            return writer.close()
        self.connections += 1
        budget, last = self._limit if self.connections == 1 else float("inf"), time.monotonic()

        async def pump(source, target):
            nonlocal budget, last
            while data := await source.read(1 << 16):
                budget = -1 if time.monotonic() - last > self._idle else budget - len(data)
                last = time.monotonic()
                if budget > 0:
                    target.write(data)
            if budget > 0:
                target.close()

        await asyncio.gather(
            pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True
        )


def run_through(made, relay, learner):
    parties = live.start(made, {name: Scripted(name, learner.size) for name in "bc"})
    parties["a"] = live.in_thread(runner.run, made["a"], learner, address=relay.address)
    assert not live.finish(parties)
    assert made["a"].chain().history.lineage.cohorts == {1: tuple("abc")}
    assert learner.trained == [1]


def test_a_connection_outlasts_long_training_behind_a_box_that_drops_idle_ones(kits):
    class Slow(Scripted):
        def train(self, *arguments):
            time.sleep(6)
            return super().train(*arguments)

    made = kits("abc", run={"rounds": 1})
    relay = Relay(made["a"].charter.coordinator.port, idle=3)
    run_through(made, relay, Slow("a"))
    assert relay.connections == 1


def test_an_upload_into_a_dead_link_is_noticed_and_sent_again_without_training_again(kits):
    made = kits("abc", run={"rounds": 1})
    relay = Relay(made["a"].charter.coordinator.port, limit=1 << 20)
    run_through(made, relay, Scripted("a", size=200_000))
    assert relay.connections > 1


def test_a_member_that_calls_too_often_is_refused_and_the_others_are_not(kits, monkeypatch):
    monkeypatch.setattr(access_control, "CALL_WINDOW", 1000)
    made = kits("abcd", run={"absences": "skip"}, deadlines={"join": 0.1})
    parties, kit = live.start(made, {}), made["d"]
    hello = wire.Hello(charter=kit.charter_digest, protocol=PROTOCOL)
    with link.open_channel(kit, kit.charter.coordinator) as channel:
        describe = rpc.FederationStub(channel).Describe
        for _ in range(access_control.MAX_CALLS):
            describe(hello, wait_for_ready=True)
        with pytest.raises(grpc.RpcError, match="over the limit of 30 calls"):
            describe(hello)
    parties |= {name: live.in_thread(runner.run, made[name], Scripted(name)) for name in "abc"}
    assert not live.finish(parties)
