"""The report of a run with an incident, as a file and in headless Chromium."""

import json
import re
import shutil
import subprocess

import pytest

from support import attacked_task
from support.commands import fedwarden

TASK = f"{attacked_task.__file__}:make_task"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
# The report allows no script, so a page around it takes the measurements.
FRAME = """<iframe src="report.html" style="width: %dpx; border: 0" onload="
  const page = this.contentDocument;
  document.body.textContent = JSON.stringify({
    width: page.documentElement.scrollWidth,
    first: page.querySelector('section').innerText,
    images: [...page.images].map(image => [image.alt, image.naturalWidth > 0]),
  })"></iframe>"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    labels = "images.labels=[w,x,y,<script>z]"
    fedwarden("simulate", "--task", TASK, "--rounds", 10, "--out", out, "--set", labels)
    return out


def test_the_page_stands_alone_keeps_text_as_text_and_shows_data_only_if_asked(run):
    page = (run / "report.html").read_text()
    assert "backdoor on label 3 (&lt;script&gt;z)" in page
    assert "<script" not in page
    assert "<td>c</td><td>5,000</td>" in page
    assert set(re.findall(r'(?:src|href)="([^;"]*)', page)) == {"data:image/png"}
    fedwarden("report", run / "kits/a", run / "asked.html", "--task", TASK)
    own = "own inputs with the trigger"
    assert (own in page, own in (run / "asked.html").read_text()) == (False, True)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("width", [1200, 360])
def test_in_a_browser_it_opens_with_the_verdict_and_fits_the_window(run, tmp_path, width):
    (run / "frame.html").write_text(FRAME % width)
    command = [
        *(BROWSER, "--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"),
        f"--user-data-dir={tmp_path}",
        (run / "frame.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", shown)[1])
    assert seen["width"] <= width
    assert "a majority of members found no backdoor in the final model" in seen["first"]
    pictures = ["accuracy by round", "loss by round", "The recovered trigger", "The splice curve"]
    assert seen["images"] == [[name, True] for name in pictures]
