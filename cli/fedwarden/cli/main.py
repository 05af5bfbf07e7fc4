"""The entry point: gathers the commands, and turns errors and signals into exit codes."""

import logging
import os
import signal
import sys

import typer

from fedwarden.cli import audit, founding, lab, parties, records
from fedwarden.common.errors import FedwardenError, StorageError

app = typer.Typer(
    help="Encrypted federated learning that finds and repairs backdoors.",
    epilog="Exit codes: 0 done, 1 failed, 2 wrong set-up, 3 out of reach, 4 run halted, "
    "5 storage fault, 6 and 7 see `audit`, 130 stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    lab.demo,
    founding.init,
    founding.sign,
    parties.coordinator,
    parties.client,
    records.status,
    records.verify,
    records.export,
    records.report,
    audit.audit,
    lab.lab,
):
    app.command()(command)


class _Formatter(logging.Formatter):
    """One line a record, with control characters escaped: some text comes from other parties."""

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in record.getMessage())
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{text}"


def main() -> None:
    # DataLoader workers fork but never use gRPC, and its fork handlers can hang them.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach our own messages.
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("fedwarden")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app(prog_name="fedwarden")
    except (FedwardenError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", StorageError.exit_code))
