"""The evaluator against pycocotools, and the bootstrap against the evaluator."""

import json
from pathlib import Path

import numpy as np
import pytest

from parity.accuracy.bootstrap import draw_weights
from parity.accuracy.boxes import BoxMetric
from parity.accuracy.masks import MaskMetric, _in_source
from parity.accuracy.metric import Predictions
from parity.core.case import Case, PreprocessSettings
from parity.core.errors import InputError
from parity.io.labels import Labels
from parity.stages.detection import DetectionPipeline
from parity.stages.geometry import place
from parity.stages.heads import DecodedHead

pytest.importorskip("pycocotools")
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def scene(data, kind, count):
    """Real labels, crowds included, and detections made from them: shifted, repeated, mislabelled, with tied scores."""
    file = data / "coco_val158" / "annotations" / "instances_val2017.json"
    truth, random = COCO(file), np.random.default_rng(0)
    crowded = {entry["image_id"] for entry in truth.anns.values() if entry["iscrowd"]}
    ids = sorted(sorted(truth.imgs, key=lambda key: key not in crowded)[:count])
    categories, results, listed = sorted(truth.cats), {}, []
    for image in truth.loadImgs(ids):
        rows, blobs, size = [], [], (image["height"], image["width"])
        for entry in truth.imgToAnns[image["id"]] * (8 if kind is BoxMetric else 1):
            x, y, w, h = np.round(entry["bbox"] + random.normal(size=4) * np.tile(entry["bbox"][2:], 2) / 12)
            label = entry["category_id"] if random.random() < 0.9 else int(random.choice(categories))
            rows.append([x, y, x + w, y + h, random.integers(1, 64) / 64, categories.index(label)])
            listed.append({"image_id": image["id"], "category_id": label, "score": rows[-1][4]})
            if kind is BoxMetric:
                listed[-1]["bbox"] = [x, y, w, h]
            else:
                moved = np.roll(truth.annToMask(entry), random.integers(4), 0)
                listed[-1]["segmentation"] = rle.encode(np.asfortranarray(moved))
                blobs.append(listed[-1]["segmentation"]["counts"])
        results[image["file_name"]] = Predictions.of(size, np.array(rows).reshape(-1, 6), blobs)
    case = Case(family="any")
    metric = kind(DetectionPipeline(case, (64, 64), DecodedHead(((1, 84, 100),))), case)
    labels = metric.read_labels(file, {name: Path(name) for name in results})
    return metric, results, labels, truth, listed, ids


@pytest.mark.parametrize(("kind", "prefix", "count"), [(BoxMetric, "", 158), (MaskMetric, "mask ", 25)])
def test_every_figure_equals_pycocotools(data, kind, prefix, count):
    metric, results, labels, truth, listed, ids = scene(data, kind, count)
    theirs = COCOeval(truth, truth.loadRes(listed), "segm" if prefix else "bbox")
    theirs.params.imgIds = ids
    theirs.evaluate()
    theirs.accumulate()
    theirs.summarize()

    ours = metric.score(results, labels, np.ones((count, 1), np.uint8))
    figures = [(ours.figures | ours.sizes)[prefix + name] for name in ("mAP50-95", "mAP50", "small", "medium", "large")]
    assert 0.1 < theirs.stats[0] < 0.9
    np.testing.assert_allclose([score.value for score in figures], theirs.stats[[0, 1, 3, 4, 5]], atol=1e-6)
    by_class = theirs.eval["precision"][..., 0, -1].mean((0, 1))
    classes = [score for name, score in ours.classes.items() if name.endswith("(mask)") == bool(prefix)]
    np.testing.assert_allclose([score.value for score in classes], by_class[by_class >= 0], atol=1e-6)
    assert figures[0].draws[0] == pytest.approx(theirs.stats[0], abs=1e-4)


def test_a_draw_scores_as_the_resampled_images_would(data):
    metric, results, labels, *_ = scene(data, BoxMetric, 40)
    random = np.random.default_rng(1)
    for name, kept in results.items():  # Copies of an image tie with each other, and must not tie with the rest.
        rows = kept.rows(6).copy()
        rows[:, 4] = random.random(len(rows))
        results[name] = Predictions.of(kept.size, rows)
    weights = draw_weights(40)[:, :3]
    assert np.array_equal(weights, draw_weights(40)[:, :3])
    for column, drawn in zip(weights.T, metric.score(results, labels, weights).figures["mAP50-95"].draws, strict=True):
        copies = {f"{name}{n}": name for name, times in zip(results, column, strict=True) for n in range(times)}
        truths = Labels("", {copy: labels.truths[name] for copy, name in copies.items()})
        literal = metric.score({copy: results[name] for copy, name in copies.items()}, truths)
        assert drawn == pytest.approx(literal.headline, abs=2e-4)


def test_no_detections_score_zero_and_resized_photos_are_refused(data):
    metric, results, labels, *_ = scene(data, BoxMetric, 5)
    empty = {name: Predictions(kept.size, b"") for name, kept in results.items()}
    score = metric.score(empty, labels, draw_weights(5)).figures["mAP50-95"]
    assert score.value == 0
    assert not score.draws.any()
    with pytest.raises(InputError, match="resized or turned"):
        metric.score({name: Predictions((10, 10), b"") for name in results}, labels)


def test_labels_with_no_object_are_refused(data, tmp_path):
    metric, *_ = scene(data, BoxMetric, 1)
    file = tmp_path / "empty.json"
    file.write_text(json.dumps({"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], "categories": []}))
    with pytest.raises(InputError, match="no labelled object"):
        metric.read_labels(file, {"a": Path("a.jpg")})


def test_a_mask_lands_on_its_source_pixels():
    mask, expected = np.zeros((64, 64), np.uint8), np.zeros((64, 128), np.uint8)
    mask[20:30, 8:64] = expected[8:28, 16:128] = 1
    counts = _in_source(mask, place((64, 128), (64, 64), PreprocessSettings()))
    assert np.array_equal(rle.decode({"size": [64, 128], "counts": counts}), expected)
