"""The entry point: gathers the commands, and turns errors and signals into exit codes."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

from fedwarden.cli import admin, audit, display, lab, parties, records, site
from fedwarden.common.errors import FedwardenError, SetupError, StorageError

EXIT_CODES = (
    "Exit codes: 0 done, 1 failed, 2 wrong set-up, 3 out of reach, 4 run halted, 5 storage fault, "
    "6 and 7 see `audit`, 130 stopped."
)
app = typer.Typer(
    help="Encrypted federated learning that finds and repairs backdoors.",
    epilog=EXIT_CODES,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(lab.demo, site.new, lab.simulate),
    *(admin.init, admin.sign, admin.admit, admin.remove, admin.excuse, admin.vouch, admin.renew),
    *(site.request, site.apply, site.doctor),
    *(parties.coordinator, parties.client),
    *(records.status, records.health, records.verify, records.export, records.report),
    *(audit.audit, lab.lab),
):
    app.command(epilog=EXIT_CODES)(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fedwarden {version('fedwarden')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the release.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # DataLoader workers fork but never use gRPC, and its fork handlers can hang them.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach our own messages.
    display.use(display.Format.PLAIN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        app(prog_name="fedwarden")
    except ModuleNotFoundError as error:  # The coordinator's image leaves out what clients need.
        text = "this command needs %s, which is not installed; use a full installation of fedwarden"
        logging.getLogger("fedwarden").critical(text, error.name)
        sys.exit(SetupError.exit_code)
    except (FedwardenError, OSError) as error:
        logging.getLogger("fedwarden").critical("%s", error)
        sys.exit(getattr(error, "exit_code", StorageError.exit_code))
