"""Each fault on the way to the coordinator gets its own name and remedy."""

import socket
import socketserver
import time
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

from fedwarden.client.tools import doctor, dry_run
from fedwarden.client.training import loading
from fedwarden.client.transport import runner
from fedwarden.common.config.charter import Address
from fedwarden.common.errors import SetupError
from fedwarden.common.membership.governing import Admin
from fedwarden.lab.local.processes import free_port
from support import live
from support.commands import ROOT, fedwarden
from support.kits import coordinator_kit, make_kits
from support.scripted import Scripted


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    made = make_kits(tmp_path_factory.mktemp("doctor"), "abc", run={"rounds": 1})
    parties = live.start(made, {})
    live.wait_until(lambda: (coordinator_kit(made).state / "progress.json").exists())
    yield made["a"]
    parties |= {name: live.in_thread(runner.run, made[name], Scripted(name)) for name in made}
    assert not live.finish(parties)


def faults(kit, **address):
    target = Address(**kit.charter.coordinator.model_dump() | address)
    return {c.name: c.text for c in doctor.Doctor(kit, target).checks() if c.result != "ok"}


@contextmanager
def answering(reply):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if self.request.recv(4096):
                self.request.sendall(reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        live.in_thread(server.serve_forever, 0.02)
        yield server.server_address[1]
        server.shutdown()


def test_a_sound_kit_and_task_pass(kit):
    output = fedwarden("doctor", kit.path, "--task", f"{ROOT}/examples/digits.py")
    assert output.count("ok  ") == len(output.splitlines()) == 12
    assert "600 examples" in output
    assert "4,810 values travel" in output
    assert output.endswith("checks: the bound, the scan, the audit\n")


def test_dns(kit, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "does not resolve" in faults(kit, host="localhost")["dns"]


def test_a_closed_port_and_another_program(kit):
    assert "nothing listens" in faults(kit, port=free_port())["port"]
    with answering(b"HTTP/1.1 400 Bad Request\r\n\r\n") as port:
        assert "does not speak TLS" in faults(kit, port=port)["tls"]


def test_a_refusing_proxy_is_named_without_its_password(kit, monkeypatch):
    monkeypatch.setattr(Address, "loopback", False)
    for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with answering(b"HTTP/1.1 403 Forbidden\r\n\r\n") as port:
        monkeypatch.setenv("https_proxy", f"http://user:hunter2@127.0.0.1:{port}")
        text = faults(kit)["proxy"]
    assert f"127.0.0.1:{port} does not reach" in text
    assert ("403" in text, "hunter2" in text) == (True, False)


def test_a_name_mismatch_lists_the_names(kit):
    assert "is for 127.0.0.1, not localhost" in faults(kit, host="localhost")["name"]


def test_another_federation(kit, tmp_path):
    other = make_kits(tmp_path, "abc", coordinator=kit.charter.coordinator)["a"]
    assert "not this federation's coordinator" in faults(other)["tls"]


def test_expiry_at_either_end(kit):
    Admin(kit.path.parent).renew(-timedelta(hours=1))
    found = faults(kit)
    Admin(kit.path.parent).renew()
    assert "expired on" in found["certificate"]
    assert "coordinator's certificate has expired" in found["tls"]


def test_clock_and_version(kit, monkeypatch):
    monkeypatch.setattr(doctor, "time", SimpleNamespace(time=lambda: time.time() - 3600))
    assert "behind the coordinator's" in faults(kit)["clock"]
    monkeypatch.setattr(doctor, "PROTOCOL", 99)
    assert "version 2 and this client 99" in faults(kit)["version"]


def test_cuda(monkeypatch):
    with pytest.raises(SetupError, match="--device cpu"):
        dry_run.device("cuda:99")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda _: "nvidia-smi")
    with pytest.raises(SetupError, match="has NVIDIA's tools, but"):
        dry_run.device("auto")


def test_a_task_that_fails_or_differs(kit, tmp_path):
    (tmp_path / "broken.py").write_text("def make_task(name):\n    return open('gone.csv')\n")
    output = fedwarden("doctor", kit.path, "--task", tmp_path / "broken.py", expect=1)
    assert "failed  task: make_task('a') failed: FileNotFoundError" in output
    assert "broken.py, line 2" in output
    with pytest.raises(SetupError, match="differ from the federation's"):
        dry_run.task(kit, loading.find(f"{ROOT}/examples/digits.py"), "cpu", b"another layout")
