import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from parity.core.errors import InputError
from parity.io.labels import classes_by_name, pair_with_images
from parity.io.labels_coco import read_coco
from parity.io.labels_folders import read_class_folders
from parity.io.labels_masks import meaning_of_white, read_mask
from parity.io.labels_yolo import read_yolo

NAMES = ("cat", "traffic light", "dog")
IMAGES = {"a": Path("set/images/a.jpg"), "b": Path("set/images/b.jpg")}
CLEAN = "1 0.5 0.5 0.2 0.4\n2 0.1 0.1 0.5 0.1 0.3 0.7\n"
ROWS = [[40, 15, 20, 20, 400, 1, 0], [10, 5, 40, 30, 1200, 2, 0]]


def yolo(folder, text, name="a.txt"):
    (folder / name).write_bytes(text.encode())
    return read_yolo(folder, IMAGES, NAMES, 3)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(".", ","),
        CLEAN.replace(".", ",").replace(" ", ";"),
        "# made by a tool\n1.0 5e-1 .5 0.2 0.4  \n" + CLEAN.splitlines()[1],
    ],
)
def test_yolo_boxes_and_polygons_as_people_save_them(tmp_path, text):
    (tmp_path / "no_such_photo.txt").write_text(CLEAN)
    (tmp_path / "classes.txt").write_text("cat\n")
    labels = yolo(tmp_path, text, "A.TXT")
    np.testing.assert_allclose(labels.truths["a"].in_pixels((50, 100)).rows, ROWS)
    assert not len(labels.truths["b"].rows)
    assert "1 image" in labels.notes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("3 0.5 0.5 0.2 0.2", "class 3 is not one"),
        ("0 50 50 20 20", "fractions"),
        ("0 nan 0.5 0.2 0.2", "fractions"),
        ("0 0.5 0.5 0.2 0.2 0.9", "6 values"),
        ("cat 0.5 0.5 0.2 0.2", "not a row of numbers"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"a.txt, line 3: .*{cause}"):
        yolo(tmp_path, CLEAN + line)


def test_labels_of_other_images_are_refused(tmp_path):
    with pytest.raises(InputError, match="no label for any of the images"):
        yolo(tmp_path, CLEAN, "other.txt")


def test_a_data_set_implies_its_labels_and_may_order_classes_otherwise(tmp_path):
    for split, label in (("val", 0), ("train", 1)):
        (tmp_path / "labels" / split).mkdir(parents=True)
        (tmp_path / "labels" / split / "a.txt").write_text(f"{label} 0.5 0.5 0.2 0.2")
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [Dog, traffic_light]\n")
    images = {"a": tmp_path / "images" / "val" / "a.jpg"}
    assert read_yolo(tmp_path / "data.yaml", images, NAMES, 3).truths["a"].rows[0, 5] == 2
    assert read_yolo(tmp_path / "labels", images, NAMES, 3).truths["a"].rows[0, 5] == 0


def coco(folder, categories, used, names=NAMES, classes=3):
    content = {
        "images": [{"id": 7, "file_name": "C:\\photos\\A.JPG"}, {"id": 8, "file_name": "gone.jpg"}],
        "annotations": [{"image_id": 7, "category_id": key, "bbox": [1, 2, 3, 4]} for key in used],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }
    (folder / "labels.json").write_text("\ufeff" + json.dumps(content), encoding="utf-8")
    labels = read_coco(folder / "labels.json", IMAGES, names, classes)
    assert list(labels.truths) == ["a"]
    return labels.truths["a"].rows[:, 5].tolist()


def test_coco_categories_find_the_models_classes(tmp_path):
    assert coco(tmp_path, {0: "pets", 5: "Dog", 9: "traffic_light"}, [5, 9]) == [2, 1]
    assert coco(tmp_path, {1: "cat", 4: "signal", 6: "dog"}, [4, 6]) == [1, 2]
    assert coco(tmp_path, {1: "dog", 2: "horse"}, [1, 2]) == [2]
    assert coco(tmp_path, {1: "person", 13: "stop sign", 90: "toothbrush"}, [1, 13, 90], (), 80) == [0, 11, 79]
    with pytest.raises(InputError, match="none of its categories, such as 'ship'"):
        coco(tmp_path, {1: "ship"}, [1])


def test_a_file_of_detections_is_not_taken_for_labels(tmp_path):
    (tmp_path / "found.json").write_text("[]")
    with pytest.raises(InputError, match="not COCO instance labels"):
        read_coco(tmp_path / "found.json", IMAGES, NAMES, 3)


@pytest.mark.parametrize(
    ("folders", "expected"), [(["Dog", "cat"], [2, 0]), (["2", "0"], [2, 0]), (["n3", "n1", "n2"], [2, 0, 1])]
)
def test_class_folders_by_name_number_or_order(tmp_path, folders, expected):
    images = {name: tmp_path / name / "1.jpg" for name in folders}
    for path in images.values():
        path.parent.mkdir()
        path.touch()
    assert list(read_class_folders(tmp_path, images, NAMES, 3).truths.values()) == expected
    (tmp_path / "x").mkdir()
    (tmp_path / "y").mkdir()
    with pytest.raises(InputError, match="neither the name nor the number"):
        read_class_folders(tmp_path, images, NAMES, 3)


def test_masks(tmp_path):
    def read(pixels, classes, mode="L", size=(1, 3)):
        Image.fromarray(np.array([pixels], np.uint8)).convert(mode).save(tmp_path / "a.png")
        return read_mask(tmp_path / "a.png", size, classes, meaning_of_white(tmp_path.iterdir(), classes))[0].tolist()

    assert read([0, 2, 255], 3, "P") == read([0, 2, 255], 3, "RGB") == [0, 2, -1]
    assert read([0, 255, 255], 2) == [0, 1, 1]
    with pytest.raises(InputError, match="holds class 7"):
        read([0, 7, 1], 3)
    with pytest.raises(InputError, match="the mask is 3x1, but its image is 4x2"):
        read([0, 1, 1], 3, size=(2, 4))
    with pytest.raises(InputError, match="colour mask"):
        read([[255, 0, 0]] * 3, 3, "RGB")
    Image.fromarray(np.uint8([[0, 1, 255]])).save(tmp_path / "b.png")
    assert read([0, 255, 255], 2) == [0, -1, -1]


@pytest.mark.parametrize(
    ("labels", "images", "paired"),
    [
        ("one/1.txt", "one/1.jpg two/1.jpg", "one/1.jpg"),
        ("train/1.txt val/2.txt", "images/val/1.jpg images/val/2.jpg", "images/val/2.jpg"),
        ("train/labels/1.txt val/labels/2.txt", "val/images/1.jpg val/images/2.jpg", "val/images/2.jpg"),
        ("1.png", "1.jpg 1.png", "1.png"),
        ("1.txt", "1.jpg 1.png", "1.jpg 1.png"),
        ("one/1.txt two/2.txt", "all/1.jpg all/2.jpg", "all/1.jpg all/2.jpg"),
    ],
)
def test_an_image_never_borrows_the_label_of_another_with_its_stem(labels, images, paired):
    found = pair_with_images(
        "", [(name, name) for name in labels.split()], {n: Path("/set", n) for n in images.split()}
    )
    assert list(found) == paired.split()


def test_names_that_differ_only_in_case_or_signs_or_repeat_stay_apart():
    names = ["a", "A", "+", "-", "crane", "crane"]
    theirs = dict(enumerate(["A", "a", "-", "+", "crane", "crane", "*"]))
    assert classes_by_name(theirs, names) == {0: 1, 1: 0, 2: 3, 3: 2, 4: 4, 5: 5}


@pytest.mark.parametrize(
    ("listed", "classes", "notes"),
    [("dog, horse, cat", [2, 0], 1), ("cat, signal, dog", [0, 1, 2], 0), ("cat, horse, dog, ship", [0, 2], 1)],
)
def test_a_data_sets_order_never_overrules_its_names(tmp_path, listed, classes, notes):
    (tmp_path / "a.txt").write_text("".join(f"{label} 0.5 0.5 0.2 0.2\n" for label in range(3)))
    (tmp_path / "data.yaml").write_text(f"val: .\nnames: [{listed}]\n")
    labels = read_yolo(tmp_path / "data.yaml", {"a": tmp_path / "a.jpg"}, NAMES, 3)
    assert (labels.truths["a"].rows[:, 5].tolist(), len(labels.notes)) == (classes, notes)


def test_the_order_of_class_folders_never_overrules_their_names(tmp_path):
    for name in ("cat", "dog", "signal"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").touch()
    with pytest.raises(InputError, match="'signal' is neither"):
        read_class_folders(tmp_path, {"a": tmp_path / "dog" / "a.jpg"}, NAMES, 3)


def test_coco_files_as_tools_and_merges_leave_them(tmp_path):
    def read(images):
        one = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 4, 4], "segmentation": [0, 0, 4, 0, 4, 4]}
        content = {"images": images, "annotations": [one], "categories": [{"id": 1, "name": "cat"}]}
        (tmp_path / "labels.json").write_text(json.dumps(content))
        return read_coco(tmp_path / "labels.json", IMAGES, NAMES, 3, masks=True)

    assert read([{"id": 1, "file_name": "a.jpg"}]).truths["a"].outlines == [[[0, 0, 4, 0, 4, 4]]]
    with pytest.raises(InputError, match=r"a\.jpg shares its id 1"):
        read([{"id": 1, "file_name": "a.jpg"}, {"id": 1, "file_name": "other.jpg"}])
