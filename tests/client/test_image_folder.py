"""Image folders as people keep them."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

from fedwarden.client import image_folder
from fedwarden.client.image_folder import ImageFolder
from fedwarden.client.training.image_files import read_image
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


def scan(path, levels, dtype=np.uint16, **options):
    """Save a row of levels as an 8 x 8 image, and return the row as a model would get it."""
    (path.parent / "cat").mkdir(exist_ok=True)
    image = path.parent / "cat" / path.name
    Image.fromarray(np.tile(np.array(levels, dtype), (8, 1))).save(image)
    ((pixels, _),) = ImageFolder(path.parent, LABELS, size=8, **options)
    image.unlink()
    return pixels[0, 0].tolist()


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm", "jp2"])
def test_a_16_bit_scan_keeps_its_brightness_and_its_finest_detail(tmp_path, suffix):
    for levels in (np.arange(8) + 300, np.arange(8) * 1000 + 58535):
        expected = 2 * levels / 65535 - 1
        assert scan(tmp_path / f"scan.{suffix}", levels) == pytest.approx(expected, abs=1e-6)


def test_the_same_picture_in_8_bits_16_bits_and_floats_gives_the_same_tensor(tmp_path):
    levels = np.arange(8) * 20 + 30
    eight = scan(tmp_path / "a.png", levels, np.uint8)
    assert scan(tmp_path / "b.png", levels * 257) == pytest.approx(eight, abs=1e-6)
    assert scan(tmp_path / "c.tif", levels / 255, np.float32) == pytest.approx(eight, abs=1e-6)


def test_a_signed_16_bit_scan_has_its_zero_in_the_middle(tmp_path):
    (tmp_path / "cat").mkdir()
    levels = np.tile(np.int16([-32768, -16384, 0, 16384] * 2), (8, 1))
    Image.fromarray(levels.view(np.uint16)).save(tmp_path / "cat/ct.tif", tiffinfo={339: 2})
    pixels, _ = ImageFolder(tmp_path, LABELS, size=8)[0]
    assert pixels[0, 0, :4].tolist() == pytest.approx([-1, -0.5, 0, 0.5], abs=1e-4)


def test_levels_that_the_format_does_not_place_need_a_window(tmp_path):
    levels = [-2000, -1000, -500, 0, 500, 1000, 3000, 0]
    windowed = scan(tmp_path / "ct.tif", levels, np.float32, window=(-1000, 1000))
    assert windowed == pytest.approx([-1, -1, -0.5, 0, 0.5, 1, 1, 0], abs=1e-6)
    with pytest.raises(SetupError, match=r"ct\.tif has levels from -2000 to 3000.*images\.window"):
        scan(tmp_path / "ct.tif", levels, np.float32)


def test_the_charters_window_reaches_the_task_with_no_code(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "cat/x-ray.png")
    settings = Images(model="squeezenet1_1", labels=LABELS, window=(0, 4095))
    assert image_folder.make_task(settings, tmp_path, "a").data[0][0].min() == pytest.approx(1)


def test_linked_folders_are_read_once_and_links_that_lead_nowhere_are_named(tmp_path, caplog):
    site = tmp_path / "site"
    for name in ("site/cat/own.png", "archive/2019/old.png", "archive/older.png", "dogs/1.png"):
        save(tmp_path / name)
    links = {
        "cat/archive": "archive",
        "cat/the-same": "archive",
        "cat/up": "site",
        "cat/unmounted": "gone",
        "dog": "dogs",
        "élan": "also-gone",
    }
    for link, target in links.items():
        (site / link).symlink_to(tmp_path / target)
    (tmp_path / "archive/2019/loop").symlink_to(tmp_path / "archive")
    folder = ImageFolder(site, LABELS, size=8)
    found = [(path.name, label) for path, label in zip(folder.paths, folder.labels, strict=True)]
    assert found == [("old.png", 0), ("older.png", 0), ("own.png", 0), ("1.png", 1)]
    for link in ("cat/the-same", "cat/up", "cat/unmounted", "élan", "2019/loop"):
        assert link in caplog.text


def test_rarer_names_are_read_and_other_files_are_counted(tmp_path, caplog):
    for name in ("a.jfif", "b.jpe", "c.avif", "@d.jpg", "@eaDir/thumbnail.jpg"):
        save(tmp_path / "cat" / name)
    for name in ("1.dcm", "2.dcm"):
        (tmp_path / "cat" / name).touch()
    assert len(ImageFolder(tmp_path, LABELS, size=8)) == 4
    assert "skipped 2 files that are not images" in caplog.text


def test_a_rotated_photo_is_upright(tmp_path):
    ramp = np.tile(np.arange(8, dtype=np.uint16) * 500 + 300, (8, 1))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray((ramp // 16).astype(np.uint8)).save(tmp_path / "photo.png", exif=exif)
    assert len(read_image(tmp_path / "photo.png", 8)[0, 0].unique()) == 1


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


def test_no_link_brings_in_another_labels_images_or_renames_a_folder(tmp_path):
    site = tmp_path / "site"
    for name in ("archive/cat/zz/cat.png", "archive/dog/dog.png"):
        save(tmp_path / name)
    (site / "lost+found").mkdir(parents=True, mode=0)
    for label in ("cat", "dog"):
        (site / label).symlink_to(tmp_path / "archive" / label)
    (site / "cat/up").symlink_to("..")
    (site / "cat/latest").symlink_to("zz")
    assert ImageFolder(site, LABELS).paths == [site / "cat/zz/cat.png", site / "dog/dog.png"]
    (site / "cat/other").symlink_to("../dog")
    with pytest.raises(SetupError, match="one folder, under two labels"):
        ImageFolder(site, LABELS)


def test_a_window_is_checked_and_is_not_applied_to_a_pgm_that_names_its_own_white(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/a.pgm").write_bytes(b"P5 1 1 4095\n" + (1024).to_bytes(2))
    pixels, _ = ImageFolder(tmp_path, LABELS, 8, window=(0, 4095))[0]
    assert pixels.mean() == pytest.approx(-0.5, abs=1e-3)
    with pytest.raises(SetupError, match="a low and a high level"):
        ImageFolder(tmp_path, LABELS, window=(5, 5))
