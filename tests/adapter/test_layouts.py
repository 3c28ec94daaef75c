"""Every known convention is read back to the reference's outputs, and no fault is."""

from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from parity.core.errors import InputError
from parity.core.tensors import TensorSpec, first
from parity.graph.model import Graph
from parity.graph.session import Session
from parity.models.adapter import adapter_for
from parity.models.adapter.arrays import mismatch
from parity.models.artifact import Artifact
from parity.models.job import Job
from parity.models.reference import Reference
from tests.layouts import (
    best_rows,
    channels_last,
    coarse,
    corners,
    ending_in,
    last_layers,
    padded,
    starting_with,
    suppressed,
    with_sums,
)

cat = torch.cat


@cache
def reference_of(family):
    reference = Reference(Job.of(family, limit=3))
    reference.graph, reference.pipeline  # noqa: B018
    vars(reference.job)["artifact"] = Artifact(Path("model"), "any")
    return reference


@cache
def inner_values(family, index):
    reference = reference_of(family)
    graph = reference.graph.computing(names := last_layers(reference))
    found = Session(graph).run(graph.named(reference.feeds(reference.samples[index])))
    return [found[name] for name in names]


def engine(family, function, inner, noise=np.asarray):
    """A deployment that shows no graph. Its outputs are `function` of the reference's, or of its last layers'."""
    reference = reference_of(family)
    feeds = [first(reference.feeds(sample)) for sample in reference.samples]

    def run(inputs):
        index = next((i for i, x in enumerate(feeds) if np.array_equal(x, first(inputs))), None)
        values = (
            inner_values(family, index or 0) if inner else reference.outputs({"preprocess": feeds[index or 0]}).values()
        )
        outputs = function(*(torch.tensor(x) * (index is not None) for x in values))
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        return {f"o{i}": noise(x.numpy()) for i, x in enumerate(outputs)}

    return adapter_for(reference, (TensorSpec("x", "float32", feeds[0].shape),), run, None, "model"), run


def error_of(family, adapter, run):
    """Of the worst part, on another image than the one that the adapter was found on."""
    reference = reference_of(family)
    feeds = reference.feeds(reference.samples[2])
    got = adapter.outputs(run(adapter.inputs([feeds])))
    parts = (
        reference.pipeline.parts(side).values() for side in (adapter.comparable(reference.outputs(feeds), got), got)
    )
    return max(map(mismatch, *parts))


def flat(maps):
    return cat([level.flatten(2) for level in maps], 2)


def sides(logits):
    return (logits.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0).view(16, 1, 1)).sum(2)


def by_anchor(level):
    return level.unflatten(1, (3, 13)).permute(0, 1, 3, 4, 2)


def best_of_product(rows):
    scores, classes = (rows[..., 5:] * rows[..., 4:5]).max(2, keepdim=True)
    return rows[..., :4], scores, classes


SOUND = {
    "rows first": ("yolov8", False, lambda y: y.mT, ""),
    "unit boxes": ("yolov8", False, lambda y: cat([y[:, :4] / 256, y[:, 4:]], 1), "boxes are in 0 to 1"),
    "corners": ("yolov8", False, lambda y: cat([corners(y[:, :4]), y[:, 4:]], 1), "boxes are corners"),
    "logits": ("yolov8", False, lambda y: (y[:, :4], y[:, 4:].logit(1e-12)), "scores are logits"),
    "scores, boxes": ("yolov8", False, lambda y: (y[:, 4:].mT, y[:, :4].mT[:, :, None]), "as 2 outputs"),
    "y first": ("yolov8", False, lambda y: (corners(y[:, :4])[:, [1, 0, 3, 2]] / 256, y[:, 4:]), "y first, in 0 to 1"),
    "best class": ("yolov8", False, best_rows, "only the best class"),
    "six maps, last first": ("yolov8", True, lambda *maps: channels_last(*maps[::-1]), "it stops at"),
    "flat buffers": ("yolov8", True, lambda *maps: [x.flatten() for x in channels_last(*maps)], "it stops at"),
    "nine maps": ("yolov8", True, with_sums, "sum of each cell's scores"),
    "classes before boxes": ("yolov8", True, lambda *m: [cat([m[i + 3], m[i]], 1)[0] for i in range(3)], "it stops at"),
    "one raw table": ("yolov8", True, lambda *m: cat([flat(m[:3]), flat(m[3:])], 1).mT, "it stops at"),
    "distances": (
        "yolov8",
        True,
        lambda *m: [cat([sides(m[i]), m[i + 3].sigmoid()], 1) for i in range(3)],
        "it stops at",
    ),
    "v5 maps": ("yolov5", True, lambda *maps: channels_last(*maps), "it stops at"),
    "v5 sigmoid maps": ("yolov5", True, lambda *maps: [level.sigmoid() for level in maps], "it stops at"),
    "v5 by anchor": ("yolov5", True, lambda *maps: [by_anchor(level) for level in maps], "it stops at"),
    "v5 raw rows": ("yolov5", True, lambda *maps: cat([by_anchor(x).flatten(1, 3) for x in maps], 1), "it stops at"),
    "v5 unit boxes": ("yolov5", False, lambda y: cat([y[..., :4] / 256, y[..., 4:]], 2), "in 0 to 1"),
    "v5 product": ("yolov5", False, lambda y: (y[..., :4], y[..., 5:] * y[..., 4:5]), "multiplied by the objectness"),
    "v5 best class": ("yolov5", False, best_of_product, "only the best class"),
    "v3 channels last": ("yolov3", False, lambda *maps: channels_last(*maps[::-1]), ""),
    "seg channels last": (
        "yolov8-seg",
        False,
        lambda y, p: (*channels_last(p), cat([y[:, :4] / 256, y[:, 4:]], 1)),
        "0 to 1",
    ),
    "seg apart": ("yolov8-seg", False, lambda y, p: (*y.split([4, 8, 32], 1), p.flatten(2)), "as 4 outputs"),
    "seg maps": ("yolov8-seg", True, lambda *m: [*m[:3], *m[4:], torch.nn.functional.silu(m[3])], "it stops at"),
    "softmax": ("classifier", False, lambda y: y.softmax(1), "ends in a softmax"),
    "best class of the image": ("classifier", False, lambda y: y.argmax(1), "only the best class"),
    "best class of each pixel": ("unet", False, lambda y: y.argmax(1).to(torch.uint8), "only the best class"),
    "pooled": ("classifier", False, lambda y: y[..., None, None], ""),
    "pixel softmax": ("unet", False, lambda y: channels_last(y.softmax(1)), "ends in a softmax"),
}

FAULTY = {
    "scores quartered": ("yolov8", False, lambda y: cat([y[:, :4], y[:, 4:] / 4], 1)),
    "no sigmoid": ("yolov8", False, lambda y: cat([y[:, :4], y[:, 4:].logit(1e-12)], 1)),
    "second sigmoid": ("yolov8", False, lambda y: cat([y[:, :4], y[:, 4:].sigmoid()], 1)),
    "boxes over another size": ("yolov8", False, lambda y: cat([y[:, :4] / 320, y[:, 4:]], 1)),
    "x and y swapped": ("yolov8", False, lambda y: cat([y[:, [1, 0, 3, 2]], y[:, 4:]], 1)),
    "classes rolled": ("yolov8", False, lambda y: (y[:, :4], y[:, 4:].roll(1, 1))),
    "classes from 1": ("yolov8", False, lambda y: best_rows(y, 1)),
    "no scores": ("yolov8", True, lambda *m: [*m[:3], *(0 * level for level in m[3:])]),
    "overflowed": ("yolov8", True, lambda *maps: [level * np.nan for level in maps]),
    "one level lacks its sigmoid": ("yolov8", True, lambda *m: [*m[:4], m[4].sigmoid(), m[5].sigmoid()]),
    "sums too small": ("yolov8", True, lambda *maps: with_sums(*maps, scale=0.2)),
    "dead sums": ("yolov8", True, lambda *maps: with_sums(*maps, scale=0)),
    "maps transposed": ("yolov8", True, lambda *maps: [level.mT for level in maps]),
    "prototypes lack their activation": ("yolov8-seg", True, lambda *maps: maps),
    "labels from 1": ("unet", False, lambda y: y.argmax(1) + 1),
    "temperature": ("classifier", False, lambda y: (y / 2).softmax(1)),
    "two softmaxes": ("classifier", False, lambda y: y.softmax(1).softmax(1)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_convention_is_read_back_and_named(name):
    family, inner, function, words = SOUND[name]
    adapter, run = engine(family, function, inner)
    assert error_of(family, adapter, run) < 2e-5
    assert words in adapter.description if words else not adapter.description
    assert "not compared" not in adapter.description


@pytest.mark.parametrize("name", [name for name in SOUND if "best class" not in name])
def test_noise_does_not_change_the_reading(name):
    family, inner, function, _ = SOUND[name]
    assert engine(family, function, inner, coarse)[0].description == engine(family, function, inner)[0].description


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_file_is_adapted_and_stays_faulty(name):
    family, inner, function = FAULTY[name]
    assert error_of(family, *engine(family, function, inner)) > 0.02


def test_ruined_scores_leave_the_boxes_their_convention():
    adapter, _ = engine("yolov8", lambda y: cat([y[:, :4] / 256, 0 * y[:, 4:]], 1), inner=False)
    assert adapter.description == "its boxes are in 0 to 1"


def test_outputs_that_do_not_give_the_result_are_refused():
    with pytest.raises(InputError, match=r"model outputs \[1, 64, 32, 32\]"):
        engine("yolov8", lambda *maps: maps[:5], inner=True)


def test_an_output_that_is_not_read_is_listed():
    adapter, _ = engine("yolov8", lambda y: (y[:, :4], y[:, 4:], torch.rand(1, 7)), inner=False)
    assert "not compared: o2" in adapter.description


def test_gradients_pass_through_the_reference_s_last_nodes():
    adapter, run = engine("yolov8", with_sums, inner=True)
    outputs = run(adapter.inputs([reference_of("yolov8").example]))
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in outputs.items()}
    finished = first(adapter.outputs(tensors))
    finished.sum().backward()
    assert np.allclose(finished.detach(), first(adapter.outputs(outputs)), atol=1e-3)
    assert tensors["o0"].grad.any()
    assert tensors["o1"].grad.any()


def test_each_slot_of_a_batch_is_read_apart():
    adapter, run = engine("yolov8", lambda *maps: channels_last(*maps), inner=True)
    reference = reference_of("yolov8")
    one, two = (run(adapter.inputs([reference.feeds(sample)])) for sample in reference.samples[:2])
    both = {name: np.concatenate([one[name], two[name]]) for name in one}
    assert np.array_equal(first(adapter.outputs(both, 1)), first(adapter.outputs(two)))


def test_an_own_export_is_not_run():
    reference, run = Reference(Job.of(limit=1)), mock.Mock()
    assert adapter_for(reference, reference.graph.inputs, run, reference.graph, "model").plain
    run.assert_not_called()


def adapted(family, model, shown=True):
    graph = Graph(model)
    run = Session(graph).run
    return adapter_for(reference_of(family), graph.inputs, run, graph if shown else None, "model"), run


@pytest.mark.parametrize("shown", [True, False])
@pytest.mark.parametrize(
    ("function", "like", "words"),
    [
        (lambda x: x / 255, None, "0 to 255"),
        (lambda x: x.flip(1) / 255, None, "takes BGR"),
        (lambda x: x.permute(0, 3, 1, 2).float().flip(1) / 255, np.zeros((1, 256, 256, 3), np.uint8), "takes BGR"),
        (lambda x: x[None], np.zeros((3, 256, 256), np.float32), ""),
    ],
)
def test_preprocessing_inside_is_found(function, like, words, shown):
    adapter, run = adapted("yolov8", starting_with(reference_of("yolov8"), function, like=like), shown)
    assert error_of("yolov8", adapter, run) < 2e-5
    assert words in adapter.description


def test_a_wrong_divisor_inside_stays_a_fault():
    adapter, run = adapted("yolov8", starting_with(reference_of("yolov8"), lambda x: x / 256))
    assert "0 to 255" in adapter.description
    assert error_of("yolov8", adapter, run) > 5e-4


def one_table(y):
    boxes, scores, classes, _ = suppressed(y, 0.4, 0.5, 20)
    return padded(cat([boxes, scores[:, None], classes[:, None]], 1), 20)


def with_image_column(y):
    boxes, scores, classes, _ = suppressed(y, 0.4, 0.5, 20)
    return cat([0 * scores[:, None], boxes, classes[:, None], scores[:, None]], 1)


def four_outputs(y):
    boxes, scores, classes, _ = suppressed(y, 0.4, 0.5, 20)
    stale = padded(scores - 1, 20) + 1  # Past the count, the buffer holds anything.
    return (scores > 0).sum().reshape(1, 1).int(), padded(boxes, 20), stale, padded(classes.int(), 20)


def as_tensorflow(y):
    count, boxes, scores, classes = four_outputs(y)
    return boxes[..., [1, 0, 3, 2]] / 256, classes.float(), scores, count[0].float()


@pytest.mark.parametrize("function", [one_table, with_image_column, four_outputs, as_tensorflow])
@pytest.mark.parametrize("shown", [True, False])
def test_nms_inside_gives_rows_and_its_thresholds(function, shown):
    reference = reference_of("yolov8")
    adapter, run = adapted("yolov8", ending_in(reference, function), shown)
    assert adapter.stage == "nms"
    if shown:
        assert adapter.settings["decode"] == {"score_threshold": 0.4, "multi_label": False}
        assert adapter.settings["nms"] == {"iou_threshold": 0.5, "max_detections": 20, "class_agnostic": False}
    feeds = reference.feeds(reference.samples[2])
    boxes, scores, classes, _ = suppressed(torch.tensor(first(reference.outputs(feeds))), 0.4, 0.5, 20)
    rows = adapter.outputs(run(adapter.inputs([feeds])))["nms"]
    assert len(rows)
    assert np.allclose(rows, np.column_stack([boxes, scores, classes]), atol=1e-2)
