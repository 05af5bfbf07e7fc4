"""Writes sample data for the other examples into `sites/`, for three sites called a, b and c.

The images are Fashion-MNIST's. The tables are scikit-learn's copy of the Wisconsin breast cancer
data, by Wolberg, Street and Mangasarian.
"""

import csv
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_breast_cancer

from fedwarden.lab import datasets

images, table = datasets.load("bundled")[0], load_breast_cancer()
for number, site in enumerate("abc"):
    for label, name in {8: "bag", 5: "sandal", 1: "trouser"}.items():
        folder = Path("sites", site, name)
        folder.mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(images.values[images.labels == label][number:240:3]):
            Image.fromarray(pixels[0].numpy()).save(folder / f"{index}.png")
    with Path(f"sites/{site}.csv").open("w", newline="") as file:
        rows = zip(table.data[number::3], table.target_names[table.target[number::3]], strict=True)
        csv.writer(file).writerows(
            [[*table.feature_names, "diagnosis"], *([*values, name] for values, name in rows)]
        )
