"""The manual against the product: its walk-throughs run, and all that it names exists."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from pydantic import BaseModel

from fedwarden.cli.main import app
from fedwarden.common.config.charter import Charter
from fedwarden.lab.attacks.attacker import Attack
from fedwarden.lab.experiments.config import Experiment
from fedwarden.lab.local.processes import free_port
from support.commands import ROOT, fedwarden, status
from support.manual import PAGES, blocks

COMMANDS = typer.main.get_command(app).commands


def shell(script, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command, environment = ["bash", "-ec", script], os.environ | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(program, folder):
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)


def check_command(line):
    name, *words = shlex.split(line, comments=True)[1:]
    known = {option for parameter in COMMANDS[name].params for option in parameter.opts}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known | {"--help"}


def test_the_quick_start(tmp_path):
    script = "".join(blocks("quick-start.md"))
    assert len(script.splitlines()) < 20
    shell(script.replace("--rounds 10", f"--rounds 10 --port {free_port()}"), tmp_path)
    assert status(tmp_path / "study/b")["state"] == "finished"
    assert python(*blocks("quick-start.md", "python"), tmp_path) == "tensor([0, 1, 2])\n"


def test_the_task_in_the_guide_passes_the_doctor(tmp_path):
    (tmp_path / "task.py").write_text(blocks("own-model.md", "python")[0])
    python(f"exec(open({str(ROOT / 'examples/make_sites.py')!r}).read())", tmp_path)
    fedwarden("init", "study", "--clients", "a,b,c", "--port", free_port(), cwd=tmp_path)
    output = fedwarden("doctor", "study/a", "--task", "task.py", expect=1, cwd=tmp_path)
    assert re.findall(r"failed +(\w+)", output) == ["port"]  # No coordinator is running.


def test_the_steps_after_an_incident(tmp_path):
    task = ROOT / "tests/support/attacked_task.py"
    fedwarden("simulate", "--task", task, "--clients", "a,b,c,d", "--rounds", 10, cwd=tmp_path)
    (tmp_path / "simulation/kits").rename(tmp_path / "study")
    output = shell("".join(blocks("incidents.md")), tmp_path)
    assert "incident in round 10: backdoor on label 3" in output
    assert "Signed version 3 of the charter: remove c" in output


def test_the_screening_example(tmp_path):
    assert python(blocks("screening.md", "python")[0], tmp_path) == "False\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_all_that_a_page_names_exists(page):
    text = page.read_text(encoding="utf-8")
    code = [*blocks(page), *re.findall(r"`([^`\n]+)`", text)]
    for line in re.findall(r"^ *(fedwarden [a-z].*)", "\n".join(code).replace("\\\n", ""), re.M):
        check_command(line)
    for target in re.findall(r"(?:^|`)make (\w+)", text, re.M):
        assert re.search(rf"^[\w ]*\b{target}\b[\w ]*:", (ROOT / "Makefile").read_text(), re.M)
    for link in re.findall(r"\]\(([^):#]+)[#)]", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"\b(?:experiments|examples|docker)/[\w./-]+\w", text):
        assert (ROOT / path).exists(), path
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_exit_codes_and_a_place_in_the_reference(name):
    command, reference = COMMANDS[name], (ROOT / "docs/commands.md").read_text()
    check_command(example := command.help.partition("Example: ")[2])
    assert example.startswith(f"fedwarden {name}")
    assert "Exit codes: 0" in command.epilog
    assert f"`{name}" in reference


def settings(model):
    for name, field in model.model_fields.items():
        nested = isinstance(field.default, BaseModel)
        yield from settings(type(field.default)) if nested else [name]


@pytest.mark.parametrize(
    ("model", "pages"),
    [(Charter, ["charter"]), (Experiment, ["lab", "charter"]), (Attack, ["lab"])],
)
def test_every_setting_is_described(model, pages):
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    assert [name for name in settings(model) if not re.search(rf"[`.\[]{name}[`.\]]", text)] == []


def test_the_api_reference_imports_and_lists_every_argument():
    text, names = (ROOT / "docs/api.md").read_text(), {}
    exec("".join(blocks("api.md", "python")), names)
    screening = [getattr(names["screening"], name) for name in names["screening"].__all__]
    for public in [names["Task"], names["ImageFolder"], *filter(inspect.isfunction, screening)]:
        for name in [public.__name__, *inspect.signature(public).parameters]:
            assert re.search(rf"`{name}`|## {name}", text), name


def test_every_module_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`(common|server|client)/([\w/]+\.py)`", text)
    assert len(named) > 10
    assert [n for n in named if not (ROOT / n[0] / "fedwarden" / n[0] / n[1]).exists()] == []


def test_the_release_is_the_changelogs_newest():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert fedwarden("--version") == f"fedwarden {newest}\n"
