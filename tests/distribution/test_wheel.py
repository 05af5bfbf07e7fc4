import os
import subprocess
import sys
import zipfile

from support.commands import ROOT


def test_the_wheel_holds_every_portion_with_its_data(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    sources = ROOT.glob("*/fedwarden/**/*.*")
    expected = {
        "/".join(path.relative_to(ROOT).parts[1:]) for path in sources if path.suffix != ".pyc"
    }
    assert expected <= names
    assert "fedwarden/__init__.py" not in names
    assert (tmp_path / "site/fedwarden/lab/data/fashion-mnist.npz").stat().st_size <= 5_000_000
    program = (
        "from fedwarden.lab import datasets as d; print(d.__file__, len(d.load('bundled')[0]))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert printed.split() == [str(tmp_path / "site/fedwarden/lab/datasets.py"), "8500"]
