import json

import cv2
import numpy as np
import pytest

from parity.demo.scenes import CLASSES, scene, write_class_scenes, write_scenes


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("write", [write_scenes, write_class_scenes])
def test_a_split_repeats_exactly_and_shares_no_image_with_another(write, tmp_path):
    for name, split in [("first", "val"), ("again", "val"), ("other", "train")]:
        write(tmp_path / name, split, 4)
    first = contents(tmp_path / "first")
    assert first == contents(tmp_path / "again")
    images = {content for path, content in first.items() if path.suffix == ".jpg"}
    assert len(images) == 4
    assert images.isdisjoint(contents(tmp_path / "other").values())


def test_scenes_vary_in_size_and_orientation():
    sizes = np.array([scene("val", index).image.shape[:2] for index in range(16)])
    assert 200 <= sizes.min() < sizes.max() <= 480
    assert set(sizes[:, 0] > sizes[:, 1]) == {True, False}
    assert (sizes % 2).any()


def test_coco_yolo_and_semantic_labels_agree(tmp_path):
    write_scenes(tmp_path, "val", 12)
    coco = pytest.importorskip("pycocotools.coco").COCO(str(tmp_path / "annotations.json"))
    assert [category["name"] for category in coco.cats.values()] == list(CLASSES)
    for number, entry in coco.imgs.items():
        stem, size = entry["file_name"].removesuffix(".jpg"), (entry["width"], entry["height"])
        assert cv2.imread(str(tmp_path / "images" / entry["file_name"])).shape[1::-1] == size
        semantic = np.zeros(size[::-1], np.uint8)
        rows = np.loadtxt(tmp_path / "labels" / f"{stem}.txt", ndmin=2)
        for row, annotation in zip(rows, coco.imgToAnns[number], strict=True):
            mask = coco.annToMask(annotation)
            y, x = mask.nonzero()
            assert annotation["bbox"] == [x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1]
            assert annotation["category_id"] == row[0] + 1
            assert np.r_[row[1:3] - row[3:] / 2, row[3:]] * (size * 2) == pytest.approx(annotation["bbox"], abs=0.01)
            semantic += mask * annotation["category_id"]
        assert np.array_equal(semantic, cv2.imread(str(tmp_path / "masks" / f"{stem}.png"), cv2.IMREAD_UNCHANGED))


@pytest.mark.parametrize(("name", "sign"), [("red ball", 1), ("blue ball", -1), ("yellow box", 1), ("cyan box", -1)])
def test_labelled_pixels_have_their_class_colour(name, sign, tmp_path):
    write_scenes(tmp_path, "val", 10)
    pixels = []
    for entry in json.loads((tmp_path / "annotations.json").read_text())["images"]:
        image = cv2.imread(str(tmp_path / "images" / entry["file_name"]))
        mask = cv2.imread(str(tmp_path / "masks" / entry["file_name"].replace(".jpg", ".png")), cv2.IMREAD_UNCHANGED)
        pixels.append(image[mask == CLASSES.index(name) + 1])
    blue, _, red = np.concatenate(pixels).mean(axis=0)
    assert sign * (red - blue) > 40


def test_sorted_class_folders_are_in_the_networks_order(tmp_path):
    write_class_scenes(tmp_path, "val", 3)
    assert tuple(sorted(path.name for path in tmp_path.iterdir())) == CLASSES
