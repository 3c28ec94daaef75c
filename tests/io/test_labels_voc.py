"""Pascal VOC labels, and YOLO's key points."""

import pytest

from parity.core.errors import InputError
from parity.io.label_formats import read_objects

NAMES = ["person", "airplane", "dining table"]


def voc(*objects):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    hand = f"<part><name>hand</name>{box.format(1, 1, 2, 2)}</part>"
    entries = (
        f"<object><name>{name}</name><difficult>{hard}</difficult>{hand}{box.format(*corners)}</object>"
        for name, hard, *corners in objects
    )
    return f"<annotation><size><width>60</width><height>40</height></size>{''.join(entries)}</annotation>"


def read(folder, **options):
    return read_objects(folder, {name: folder / f"{name}.jpg" for name in "ab"}, NAMES, 3, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_classes_pair_by_name_and_difficult_objects_need_not_be_found(tmp_path, encoding):
    text = voc(("aeroplane", 0, 10, 5, 30.5, 25), ("diningtable", 1, 0, 0, 4, 4), ("unicorn", 0, 1, 1, 2, 2))
    (tmp_path / "a.xml").write_text(text, encoding)
    labels = read(tmp_path)
    assert list(labels.truths) == ["a"] and labels.truths["a"].size == (40, 60)
    assert labels.truths["a"].rows.tolist() == [[10, 5, 20.5, 20, 410, 1, 0], [0, 0, 4, 4, 16, 2, 1]]
    assert "unicorn" in labels.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation><object>", "a.xml: not readable XML"),
        (voc(("person", 0, 9, 0, 3, "x")), "a.xml: object 1 needs a <bndbox>"),
        (voc(("unicorn", 0, 1, 1, 2, 2)), "none of its classes"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "a.xml").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_yolo_key_points_with_and_without_visibility(tmp_path):
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2 0.5 0.25 2 0 0 0\n0 0.5 0.5 0.2 0.2 0.1 0.5 0 0")
    points = read(tmp_path, keypoints=2).truths["a"].in_pixels((40, 60)).points
    assert points.tolist() == [[[30, 10, 2], [0, 0, 0]], [[6, 20, 1], [0, 0, 0]]]
    with pytest.raises(InputError, match="line 1: 11 values; expected a class, a box and 5 key points"):
        read(tmp_path, keypoints=5)
