"""Calibration caches as targets, on the bundled detector and on YOLOv8n."""

import struct

import pytest

from parity import api
from parity.core.errors import InputError
from parity.diagnose.stale import foreign_names, foreign_ranges
from parity.graph.calibrate import calibrate
from parity.graph.quantise import default_layers, weighted_layers
from parity.io.calibration_cache import CalibrationCache, read_cache
from parity.models.job import Job
from parity.models.reference import Reference

SMALL = {"limit": 4, "calibration_count": 4}


@pytest.fixture(scope="module")
def ranges():
    reference = Reference(Job.of("yolov8", **SMALL))
    return calibrate(
        reference.graph, [x.activation for x in default_layers(reference.graph)], reference.calibration_feeds()
    )


def run_with(ranges, folder):
    lines = [f"{name}: {struct.pack('>f', limit / 127).hex()}" for name, limit in ranges.items()]
    (folder / "model.cache").write_text("\r\n".join(["TRT-8601-MinMaxCalibration", *lines]))
    return api.run("yolov8", calibration=folder / "model.cache", out=folder / "out", **SMALL)


def test_a_cache_that_belongs_passes_as_an_emulation(ranges, tmp_path):
    results = run_with(ranges, tmp_path)
    (target,) = results.targets
    assert (results.verdict, target.name, target.emulated) == ("pass", "onnxruntime-int8", True)
    assert target.agreement.loss > 0.01


def test_a_cache_with_other_names_fails_although_the_network_then_runs_in_float(ranges, tmp_path):
    results = run_with({f"/0{name}": limit for name, limit in ranges.items()}, tmp_path)
    assert (results.verdict, results.findings[0].cause) == ("fail", "stale-calibration")


def test_a_cache_with_other_ranges_is_stale(ranges, tmp_path):
    names = list(ranges)
    results = run_with(ranges | {name: ranges[name] * 6 for name in names[1::2]}, tmp_path)
    assert (results.verdict, results.findings[0].cause) == ("fail", "stale-calibration")


def test_a_cache_is_for_int8(tmp_path):
    with pytest.raises(InputError, match="at int8 alone"):
        api.run("yolov8", calibration=tmp_path / "model.cache", precision="fp16", out=tmp_path)


def test_yolov8n_tells_its_own_caches_from_those_of_other_models(data, photos):
    case = {"images": photos, "imgsz": 320, "limit": 4, "calibration_count": 8}
    own = Reference(Job.of("yolov8", weights=data / "models" / "yolov8n.pt", **case))
    for path in (data / "calibration").iterdir():
        assert foreign_names(own.graph, read_cache(path), "").cause == "stale-calibration"
    tensors = [layer.activation for layer in weighted_layers(own.graph)]
    feeds = [own.graph_feeds(own.feeds(sample)) for sample in own.samples]
    for calibrator in ("minmax", "entropy"):
        found = calibrate(own.graph, tensors, own.calibration_feeds(), calibrator)
        # Exporters that number their tensors give the same names to other layers after any edit.
        shifted = dict(zip(list(found)[1:], list(found.values())[:0:-1], strict=True))
        for ranges, stale in ((found, False), (found | shifted, True)):
            cache = CalibrationCache(data / "made.cache", f"TRT-8601-{calibrator}", ranges)
            assert bool(foreign_ranges(own.graph, cache, feeds, "")) == stale, calibrator
