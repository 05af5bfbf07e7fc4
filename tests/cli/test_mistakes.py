"""Each mistake ends in a message that names its cause, never in a traceback."""

import subprocess
import sys

import pytest

from support.commands import fedwarden, init, status


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return init(tmp_path_factory.mktemp("study"), clients=" a, b ,c,")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("client coordinator --task t.py:f", "wrong kit: it belongs to the coordinator"),
        ("coordinator a", "wrong kit: it belongs to the client"),
        ("export coordinator m.safetensors", "wrong kit"),
        ("status .", "is not a kit"),
        ("init . --clients a,b,c", "never overwritten"),
        ("init new --clients a,b,c --set training.epoch=2", "did you mean 'epochs'"),
        ("init new --clients a,b,c --set run.rounds.x=2", "is not a setting"),
        ("init new --clients a,b,c --defence strong", "'default', 'paper' or 'off'"),
        ("init new --clients a,b,c --rounds 0", "run.rounds"),
        ("client a --task missing.py:make_task", "no task file missing.py"),
        ("init new --clients a,b,c --set epochs=2", "did you mean 'training.epochs'"),
        ("init new --clients a,b,c --set training.lr=1", "there are optimizer, epochs"),
        ("init new --clients a,b,c --weights federation.toml", "not a safetensors file"),
        ("init new", "--clients a,b,c"),
        ("apply a federation.toml", "federation.toml is not a bulletin"),
        ("remove . c", "Admit another site first"),
        ("export a .", "is a directory"),
        ("export a new/", "add a file name"),
        ("export a m.safetensors", "no certified model yet"),
    ],
)
def test_a_wrong_command_is_explained(study, command, message):
    assert message in fedwarden(*command.split(), expect=2, cwd=study)


def test_a_kit_that_has_not_run_has_a_status_and_a_report(study, tmp_path):
    assert status(study / "b")["state"] == "not_started"
    fedwarden("report", study / "b", tmp_path / "report.html")
    assert "has not finished" in (tmp_path / "report.html").read_text()


def test_the_coordinator_and_status_do_not_import_torch(study):
    program = (
        "import sys, fedwarden.server.transport.service; from fedwarden.cli.main import app;"
        f"app(['verify', r'{study / 'a'}'], standalone_mode=False);"
        f"app(['status', r'{study / 'a'}'], standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
