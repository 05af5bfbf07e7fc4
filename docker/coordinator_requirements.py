"""Prints the project's dependencies, less those that only clients and the lab need."""

import re
import tomllib
from pathlib import Path

CLIENT_ONLY = {
    "jinja2",
    "joblib",
    "matplotlib",
    "pillow",
    "scikit-learn",
    "scipy",
    "torch",
    "torchvision",
}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if re.split(r"[<>=]", requirement)[0] not in CLIENT_ONLY:
        print(requirement)
