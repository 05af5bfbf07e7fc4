"""Which model `export` writes, and what it says about it."""

import pytest
from safetensors import safe_open

from fedwarden.client.tools.export import export
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger.steps import Step
from fedwarden.common.storage import disk
from support.commands import fedwarden, status
from support.scripted import federate


def stored(federation, name="a"):
    """A site's kit, with the state that the site has in memory."""
    kit, memory = federation.kits[name], federation.stores[name]
    with disk.open_store(kit.state) as store:
        for height, certificate in enumerate(memory.ledger):
            store.append(height, certificate)
        store.blobs.update(memory.blobs)
    return kit


def metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_a_model_that_nobody_could_audit_is_written_and_never_called_clean(kits, tmp_path):
    federation = federate(kits("abc"), {"audit_says": "inconclusive"})
    federation.run()
    kit, file, page = stored(federation), tmp_path / "model", tmp_path / "report.html"
    assert "warning: the audit of this model reached no majority" in fedwarden(
        "export", kit.path, file
    )
    assert (metadata(file)["fedwarden.round"], metadata(file)["fedwarden.audited"]) == (
        "3",
        "false",
    )
    assert "reached no majority" in fedwarden("status", kit.path)
    fedwarden("report", kit.path, page)
    assert "reached no majority" in page.read_text()
    assert "found no backdoor" not in page.read_text()
    assert "verdict passed" not in page.read_text()


def test_a_halted_run_gives_a_model_that_was_set_aside_only_by_its_round(kits, tmp_path):
    accuser = {"audit_says": "backdoor"}
    federation = federate(kits("abcd"), c=accuser, d=accuser)
    federation.run()
    kit, file = stored(federation), tmp_path / "model"
    assert "model of round 1, 2, 3" in fedwarden("export", kit.path, file, expect=4)
    assert "no trained model of round 0" in fedwarden(
        "export", kit.path, file, "--round", 0, expect=2
    )
    assert not file.exists()
    assert "(c, d voted against it)" in fedwarden("export", kit.path, file, "--round", 3)
    assert (
        metadata(file)["fedwarden.digest"] == federation.history.incidents[0].suspect.digest.hex()
    )
    assert status(kit.path)["set_aside"] == [1, 2, 3]
    assert "4 stored models" in fedwarden("verify", kit.path)


@pytest.mark.parametrize("step", [Step.ROUND, Step.REMEDY])
def test_the_starting_model_is_no_result_before_the_first_round_or_during_a_repair(
    kits, tmp_path, step
):
    federation = federate(kits("abc"), c={"attacks": {3}})
    federation.run(lambda: federation.clients["a"].history.step is step)
    with pytest.raises(SetupError, match="no trained model has passed the checks yet"):
        export(stored(federation), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_model_with_as_many_votes_against_it_as_for_it_is_written_only_by_its_round(
    kits, tmp_path
):
    attacker = {"attacks": {2}, "audit_says": "clean"}
    federation = federate(
        kits("abc"), {"scan_says": "clean"}, b={"audit_says": "inconclusive"}, c=attacker
    )
    federation.run()
    kit = stored(federation)
    with pytest.raises(SetupError, match="a voted against the model of round 3"):
        export(kit, tmp_path / "model")
    assert export(kit, tmp_path / "model", 3) == federation.history.model
