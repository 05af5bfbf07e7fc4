import json

from safetensors.torch import load_file

from fedwarden.lab import demo_task
from support.commands import fedwarden, status


def test_the_demo_catches_and_repairs_its_backdoor(tmp_path):
    output = fedwarden("demo", "--out", tmp_path, "--seed", 2, cwd=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["attack_success_before"] >= 0.8
    assert summary["attack_success_after"] <= 0.05
    assert summary["accuracy"] >= 0.8
    (incident,) = status(tmp_path / "kits/a")["incidents"]
    assert (incident["round"], incident["labels"], incident["outcome"]) == (15, [5], "repaired")
    assert "Backdoor on label 5 detected in round 15 and repaired" in output
    assert summary["suspects"] == [summary["attacker"]]
    assert f"The sites suspect {summary['attacker']}." in output
    demo_task.make_model().load_state_dict(load_file(tmp_path / "model.safetensors"))
    report = (tmp_path / "report.html").read_text()
    for picture in ("accuracy by round", "The recovered trigger", "The splice curve"):
        assert f'alt="{picture}"' in report
    assert 'class="backdoor">backdoor</b>: a, b, c, d, e' in report
