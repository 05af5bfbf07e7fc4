"""Image folders as people keep them."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

from fedwarden.client import image_folder
from fedwarden.client.image_folder import ImageFolder
from fedwarden.common.config.settings import Images
from fedwarden.common.errors import SetupError

LABELS = ["cat", "dog", "élan"]


def save(path, mode="RGB", colour="white", size=(9, 5), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)


def test_strays_are_skipped_and_every_mode_and_size_comes_out_alike(tmp_path):
    save(tmp_path / "Dog/grey.JPG", "L")
    save(tmp_path / "Dog/march/alpha.png", "RGBA", size=(40, 70))
    save(tmp_path / "Dog/print.tif", "CMYK", (0, 0, 0, 0))
    save(tmp_path / unicodedata.normalize("NFD", "élan") / "palette.gif", "P")
    for stray in ("Dog/Thumbs.db", "Dog/._grey.JPG", "notes.txt", "__MACOSX/x.jpg", "docs/a.pdf"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    folder = ImageFolder(tmp_path, LABELS, size=8)
    assert sorted(folder.labels) == [1, 1, 1, 2]  # This site has no cats.
    assert all(pixels.shape == (3, 8, 8) and pixels.min() == 1 for pixels, _ in folder)


def test_a_16_bit_scan_keeps_its_contrast_and_a_rotated_photo_is_upright(tmp_path):
    ramp = np.tile(np.arange(8, dtype=np.uint16) * 500 + 300, (8, 1))
    Image.fromarray(ramp).save(tmp_path / "scan.png")
    assert len(image_folder.read_image(tmp_path / "scan.png", 8)[0, 0].unique()) == 8
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((ramp // 16).astype(np.uint8)).save(tmp_path / "photo.png", exif=exif)
    assert len(image_folder.read_image(tmp_path / "photo.png", 8)[0, 0].unique()) == 1


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [("cat/torn.png", 50, r"cannot read the image .*torn\.png"), ("cow/1.png", None, "cow holds")],
)
def test_an_unreadable_image_or_an_unknown_label_is_named(tmp_path, name, keep, message):
    save(tmp_path / "cat/good.png")
    save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:keep])
    with pytest.raises(SetupError, match=message):
        ImageFolder(tmp_path, LABELS)


def test_new_files_move_no_image_into_or_out_of_the_holdout(tmp_path):
    held = []
    for numbers in (range(0, 200, 2), range(1, 200, 2)):
        for number in numbers:
            save(tmp_path / f"cat/{number}.png")
        folder = ImageFolder(tmp_path, LABELS, size=8)
        held.append({int(folder.paths[index].stem) for index in folder.split()[1].indices})
    assert held[0] == {number for number in held[1] if number % 2 == 0} != set()


def test_a_mistyped_model_gets_a_suggestion():
    with pytest.raises(SetupError, match="try resnet18"):
        image_folder.build_model(Images(model="resnet-18", labels=LABELS))
