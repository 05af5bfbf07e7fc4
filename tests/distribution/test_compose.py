"""docker-compose.yml as far as it can be tested without a Docker engine."""

import shutil
import subprocess
import sys

import pytest
import yaml

from fedwarden.lab.local.processes import free_port
from support.commands import ROOT, Parties, fedwarden, status

PARTIES = ["coordinator", *"abcde"]


def services(**variables):
    text = (ROOT / "docker-compose.yml").read_text()
    for written, value in variables.items():
        assert f"${{{written}}}" in text
        text = text.replace(f"${{{written}}}", value)
    return yaml.safe_load(text)["services"]


@pytest.mark.parametrize("gpu", [False, True])
def test_compose_accepts_the_files(gpu):
    files = ["-f", "docker-compose.yml", *["-f", "docker-compose.gpu.yml"] * gpu]
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            resolved = subprocess.run(
                [*command, *files, "config"], cwd=ROOT, capture_output=True, check=True
            )
            found = yaml.safe_load(resolved.stdout)["services"]
            assert set(found) == {"init", *PARTIES}
            assert [name for name in found if "deploy" in found[name]] == [*"abcde"] * gpu
            return
    pytest.skip("Docker Compose is not installed")


def test_each_party_mounts_its_own_kit_and_nothing_else():
    for name, service in services().items():
        assert (ROOT / service["build"]["dockerfile"]).is_file()
        assert name == "init" or service["volumes"] == [f"{name}:/kit"]


def test_the_coordinators_image_leaves_torch_out():
    script = ROOT / "docker/coordinator_requirements.py"
    listed = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout
    assert "tenseal" in listed
    assert "torch" not in listed


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        pytest.param(["--rounds=8", "--defence=off"], [], id="brief"),
        pytest.param([], ["repaired"], id="whole", marks=pytest.mark.long),
    ],
)
def test_the_service_commands_run_the_federation_as_processes(tmp_path, options, outcomes):
    address = {"FEDWARDEN_HOST:-coordinator": "127.0.0.1", "FEDWARDEN_PORT:-8470": str(free_port())}
    defined, kits = services(**address), tmp_path / "kits"
    for volume in defined["init"]["volumes"]:
        (kits / volume.rpartition("/")[2]).mkdir(parents=True)
    for _ in range(2):  # `docker compose up` runs it on every start.
        command = (kits if word == "/kits" else word for word in defined["init"]["command"])
        fedwarden(*command, *options)
    with Parties(tmp_path) as parties:
        for name in PARTIES:
            alone = shutil.copytree(kits / name, tmp_path / name / "kit")
            command = [alone if word == "/kit" else word for word in defined[name]["command"]]
            parties.start(name, *command, **defined[name].get("environment", {}))
        parties.wait_for("a", "round 1/")
        for name in ("coordinator", "a"):
            *probe, _ = defined[name]["healthcheck"]["test"][2:]
            fedwarden(*probe, tmp_path / name / "kit")
        parties.wait()
    fedwarden(*probe, tmp_path / "a/kit", expect=1)
    state = status(tmp_path / "a/kit")
    assert (state["state"], [i["outcome"] for i in state["incidents"]]) == ("finished", outcomes)
