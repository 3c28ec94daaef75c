import numpy as np
import pytest
from PIL import Image

from parity.core.errors import InputError
from parity.io import images
from parity.io.samples import find_samples

RGB = np.zeros((16, 32, 3), np.uint8) + np.uint8([200, 120, 40])


def find(source):
    return find_samples(str(source), images.SUFFIXES, images.read_image)


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB).save(folder / name)


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.JPG"), ("RGBA", "照 片.png"), ("CMYK", "a.jpg"), ("P", "a.png")])
def test_colour_modes_give_bgr_bytes(tmp_path, mode, name):
    Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    np.testing.assert_allclose(find(tmp_path)[0].image.astype(int), RGB[..., ::-1], atol=3)


@pytest.mark.parametrize("grey", [np.uint8(120), np.uint16(120 * 257)])
def test_grey_of_8_and_16_bits(tmp_path, grey):
    Image.fromarray(np.full((4, 6), grey)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(find(tmp_path)[0].image, np.full((4, 6, 3), 120, np.uint8), strict=True)


def test_an_exif_turn_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    assert find(tmp_path)[0].size == (32, 16)


def test_stray_files_are_passed_over_and_equal_stems_kept_apart(tmp_path):
    write(tmp_path, "a.jpg", "a.png", "b.jpg")
    for stray in ("._b.jpg", "Thumbs.db", "b.txt"):
        (tmp_path / stray).write_text("stray")
    assert find(tmp_path).names == ["a.jpg", "a.png", "b"]


def test_a_folder_a_glob_a_list_and_a_data_set_name_the_same_images(tmp_path):
    write(tmp_path, "set/images/val/b.jpg", "set/images/val/a 1.jpg")
    listing = '\ufeff"images\\val\\b.jpg"\r\n\r\n./images/val/a 1.jpg \r\n'
    (tmp_path / "set/val.txt").write_bytes(listing.encode())
    (tmp_path / "set/data.yaml").write_text("path: ../datasets/set\nval: images/val\n")
    for source in ("set/images", "set/**/*.jpg", "set/val.txt", "set/data.yaml"):
        assert find(tmp_path / source).names == ["a 1", "b"]


def test_the_real_data_set_file(data):
    assert len(find(data / "coco128/coco128.yaml")) == 128


def test_bad_sources_are_named(tmp_path):
    (tmp_path / "list.txt").write_text("\nmissing.jpg\n")
    for source, message in [("", "holds no"), ("absent", "no such file"), ("list.txt", "line 2: 'missing.jpg'")]:
        with pytest.raises(InputError, match=message):
            find(tmp_path / source)


@pytest.mark.parametrize(
    ("name", "kept"), [("a.jpg", 0), ("a.jpg", 0.01), ("a.png", 0), ("a.png", 0.01), ("a.png", 0.6)]
)
def test_a_cut_image_is_refused(tmp_path, name, kept):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(99, 99, 3), dtype=np.uint8)).save(tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(InputError, match=f"{name}: not a readable image"):
        find(tmp_path)[0]


@pytest.mark.parametrize("side", [12000, 60000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "a.ppm").write_bytes(f"P6 {side} {side} 255 ".encode())
    with pytest.raises(InputError, match="limit of 120,000,000 pixels"):
        find(tmp_path)[0]
