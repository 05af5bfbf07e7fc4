"""What a run shows of itself: logs, the bar, `status --watch`, and the three kinds of metrics."""

import json
import os
import pty
import struct
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection

from tensorboardX.proto.event_pb2 import Event

from fedwarden.lab.local.processes import COMMAND, free_port
from support.commands import ROOT, Parties, fedwarden, init

DIGITS = f"{ROOT / 'examples/digits.py'}:make_task"


def scrape(port):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics")
    return connection.getresponse().read().decode()


def scalars(folder):
    (path,) = folder.iterdir()
    records = path.read_bytes()
    while records:
        (length,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)


def test_every_view_of_one_run(tmp_path):
    study, port = init(tmp_path / "study", "--rounds", 4, "--set=deadlines.join=1"), free_port()
    with Parties(tmp_path) as parties:
        views = "--log", "json", "--prometheus", port, "--tensorboard", tmp_path / "state"
        parties.start("coordinator", "coordinator", study / "coordinator", *views)
        parties.start("watch", "status", study / "a", "--watch")
        for name in "ab":
            parties.start_party(study, name, DIGITS)
        parties.wait_for("watch", "waiting for c (paused)")
        while "fedwarden_paused 1.0" not in scrape(port):
            time.sleep(0.1)
        assert "fedwarden_rounds 4.0" in scrape(port)
        fedwarden("health", study / "a")

        reader, terminal = pty.openpty()
        command, shown = [*COMMAND, "client", study / "c", "--task", DIGITS], b""
        environment = os.environ | {"TERM": "xterm"}
        parties.processes["c"] = subprocess.Popen(command, stderr=terminal, env=environment)
        (tmp_path / "c.log").touch()
        os.close(terminal)
        with suppress(OSError):
            while part := os.read(reader, 4096):
                shown += part
        parties.wait()
    assert "━".encode() in shown
    assert b"round 4/4: 3 updates summed" in shown
    assert "\x1b" not in parties.log("a")
    assert parties.log("watch").splitlines()[-4] == "finished: 4 of 4 rounds done"
    fedwarden("health", study / "a", expect=1)
    logged = [json.loads(line) for line in parties.log("coordinator").splitlines()]
    assert (logged[-1]["level"], logged[-1]["message"]) == ("info", "run finished after round 4")

    lines = (study / "a/state/metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    assert [row["round"] for row in rows] == [1, 2, 3, 4]
    assert rows[-1]["loss"] < rows[0]["loss"]
    plotted = [round(value, 4) for tag, _, value in scalars(tmp_path / "state") if tag == "loss"]
    assert plotted == [round(row["loss"], 4) for row in rows]
