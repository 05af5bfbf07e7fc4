"""A real coordinator and real clients on loopback, with TLS and encryption, in threads."""

import asyncio
import threading
import time
from concurrent.futures import Future

from fedwarden.client.protocol.machine import Client
from fedwarden.client.transport import runner
from fedwarden.common.monitoring import progress
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.server.protocol.machine import Coordinator
from fedwarden.server.transport.service import serve
from support.kits import coordinator_kit
from support.scripted import held_model


def in_thread(function, *arguments, **keywords):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def start(kits, learners, coordinator=Coordinator, machines=None):
    """Start the coordinator, and a client for each learner. Returns their futures by name."""
    serving = serve(coordinator_kit(kits), machine=coordinator)
    parties = {"coordinator": in_thread(asyncio.run, serving)}
    for name, learner in learners.items():
        machine = (machines or {}).get(name, Client)
        parties[name] = in_thread(runner.run, kits[name], learner, machine=machine)
    return parties


def finish(parties):
    """Wait for every party, and return the errors of those that failed."""
    errors = {name: future.exception(timeout=120) for name, future in parties.items()}
    return {name: error for name, error in errors.items() if error}


def run(kits, learners, coordinator=Coordinator, machines=None):
    return finish(start(kits, learners, coordinator, machines))


def final_model(kit):
    return held_model(BlobStore(kit.state), kit.chain().history)


def notice(kit):
    return progress.read(kit.state)


def wait_until(condition):
    while not condition():
        time.sleep(0.02)
