"""The Kubernetes manifests as far as they can be tested without a cluster."""

import shutil
import subprocess

import kubernetes_validate
import yaml

from support.commands import ROOT, Parties, fedwarden, init, status


def manifests(role, root=""):
    text = (ROOT / f"docker/kubernetes/{role}.yaml").read_text()
    for mount in ("/state", "/secret", "/data"):
        text = text.replace(mount, f"{root}{mount}")
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


def test_the_manifests_match_the_api_schemas():
    documents = [*manifests("coordinator").values(), *manifests("client").values()]
    checked = [kubernetes_validate.validate(each, "1.32", strict=True) for each in documents]
    assert len(checked) == 5


def test_the_containers_commands_run_a_federation_as_processes(tmp_path):
    study = init(tmp_path / "study", "--rounds", 2)
    with Parties(tmp_path) as parties:
        for name in ("coordinator", "a", "b", "c"):
            root, role = tmp_path / name, "client" if len(name) == 1 else name
            shutil.copytree(study / name, root / "secret")
            fedwarden("new", root / "data")
            pod = manifests(role, root)["Job"]["spec"]["template"]["spec"]
            for _ in range(2):  # It runs again whenever the pod is replaced.
                subprocess.run(pod["initContainers"][0]["command"], check=True)
            parties.start(name, *pod["containers"][0]["args"])
        parties.wait()
    assert status(tmp_path / "a/state/kit")["state"] == "finished"
