"""The file in which a running party tells `status` and `health` what the run is waiting for."""

import json
import time
from pathlib import Path

from google.protobuf import json_format

from fedwarden.common.protocol.transport import HEARTBEAT_SECONDS
from fedwarden.common.storage.files import write_private
from fedwarden.proto.v1 import federation_pb2 as wire

FILE = "progress.json"
STALE_SECONDS = 6 * HEARTBEAT_SECONDS


def write(state: Path, notice: wire.Waiting) -> None:
    content = {"format": 1, "time": time.time(), "waiting": json_format.MessageToDict(notice)}
    write_private(state / FILE, json.dumps(content).encode(), durable=False)


def read(state: Path) -> wire.Waiting | None:
    """The present wait; None unless the party is running and in touch with the coordinator."""
    try:
        content = json.loads((state / FILE).read_bytes())
    except OSError, ValueError:
        return None
    if (age := abs(time.time() - content["time"])) > STALE_SECONDS:
        return None
    notice = json_format.ParseDict(content["waiting"], wire.Waiting())
    notice.seconds_left = max(0, notice.seconds_left - int(age))
    return notice
