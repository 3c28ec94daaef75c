"""Results to draw."""

import numpy as np
from msgspec.structs import replace

from parity.compare.stats import measure
from parity.core.accuracy import Accuracy, BaselineComparison, Figure, Step
from parity.core.evidence import Box, Detection, Photo
from parity.core.repair import Culprit, CurvePoint, FloatLayer, Repair, Study, StudyRow, Verification
from parity.core.results import Agreement, Drop, Finding, ImageResult, Layer, Results, StageResult, Target
from parity.measure.evidence.layers import layer_detail
from parity.measure.evidence.pictures import jpeg

SIGNAL = np.random.default_rng(0).normal(size=(1, 4, 6, 6)).astype(np.float32)


def network(count=30):
    stats = measure(SIGNAL, SIGNAL)
    layers = [
        Layer(
            name=f"/block.{n // 10}/conv{n}",
            op="Relu" if n % 3 else "Conv",
            module=f"block.{n // 10}.conv{n}",
            inputs=[f"/block.{(n - 1) // 10}/conv{n - 1}"],
            precision="int8",
            accumulated=replace(stats, rms_error=(n + 1) / 1000),
            isolated=replace(stats, rms_error=(n * 7 % 30 + 1) / 10000),
            limit=0.01,
            impact=0.9 if n == 12 else 0.001,
        )
        for n in range(count)
    ]
    layers[12].detail, layers[12].dump = layer_detail("a", SIGNAL, SIGNAL.clip(-1, 1)), "dumps/a/0012.npz"
    return layers


def photo(seed=0, side=64):
    box = Box(corners=(5, 5, 30, 40), score=0.9, label=0, outline=[[6, 6, 20, 8, 12, 30]])
    other = replace(box, corners=(40, 5, 60, 40), label=1)
    found = [Detection(change="lost", reference=box), Detection(change="new", actual=other)]
    pixels = np.random.default_rng(seed).integers(0, 255, (side, side, 3), np.uint8)
    return Photo(picture=jpeg(pixels), size=(64, 64), detections=found)


def image(name, cost, shown=None):
    return ImageResult(name=name, agreement=Agreement(cost=cost, weight=10, counts={"lost": 1}), photo=shown)


def failing():
    def stages(engine):
        return [StageResult(name="preprocess", status="pass"), StageResult(name="engine", status=engine, chained="far")]

    broken = Target(
        name="ort-int8",
        status="fail",
        stages=stages("fail"),
        agreement=Agreement(cost=1, weight=2, counts={"lost": 3}),
        images=[image("mild", 1, photo()), image("bare", 0), image("worst", 5, photo(1))],
        layers=network(),
    )
    healthy = Target(name="ort-fp16", status="pass", emulated=True, stages=stages("pass"), layers=network(20))
    finding = Finding(target="ort-int8", stage="engine", layer="/block.1/conv12", message="it clips", fix="Widen it.")
    return Results(
        verdict="fail",
        stages=["preprocess", "engine"],
        class_names=["cat", "dog"],
        findings=[finding],
        targets=[healthy, broken, Target(name="tensorrt", status="skip", reason="no driver")],
    )


def with_accuracy(results, name="cat"):
    figure = Figure(name="mAP", value=0.4, reference=0.45, drop=0.05, interval=(0.03, 0.07), limit=0.01)
    results.targets[1].accuracy = Accuracy(
        **{"metric": "mAP", "map": 0.4, "reference_map": 0.45, "drop": 0.05, "interval": (0.03, 0.07)},
        **{"confidence": 0.9, "limit": 0.01, "decision": "fail", "summary": "too far", "labelled": True, "images": 3},
        figures=[figure],
        classes=[*(replace(figure, name=f"c{n}") for n in range(20)), replace(figure, name=name, decision="fail")],
        waterfall=[Step(stage="preprocess", value=0.44, drop=0.01), Step(stage="engine", value=0.4, drop=0.04)],
        baseline=BaselineComparison(path=name, status="fail", summary="worse", figures=[figure], changes=[name]),
    )
    return results


def repaired(name="conv"):
    before, after = (Verification(runtime="ORT", images=9, loss=0.1, estimated_drop=drop) for drop in (0.4, 0.004))
    repair = Repair(
        **{"met": True, "summary": "Within the goal.", "precision": "int8", "max_drop": 0.01, "share": 0.9},
        culprits=[Culprit(layer=name, module=None, cause="clipping", message="it clips")],
        float_layers=[FloatLayer(name=name, share=0.1)],
        curve=[
            CurvePoint(label=f"{n} in float", share=1 - n / 10, loss=0.1, drop=0.02 / (1 + 3 * n)) for n in range(3)
        ],
        before=before,
        after=after,
    )
    rows = [StudyRow(calibrator=c, images=8, loss=0.1, drop=0.02, coverage=0.5) for c in ("minmax", "entropy")]
    study = Study(precision="int8", judged_images=9, rows=rows, advice="Use minmax.")
    target = Target(name="ort-int8", status="pass", notes=["few images"])
    return Results(verdict="pass", repair=repair, study=study, targets=[target])


def names(page):
    return page.locator(".target:not([hidden]) .layers tbody tr > td:first-child > :first-child")


def with_drops(results):
    results.deployed = "model.onnx"
    for target, value in zip(results.targets, (0.001, 0.049), strict=False):
        target.drop = Drop(metric="mAP50-95", value=value, low=value - 0.005, high=value + 0.04, limit=0.02, inputs=8)
        target.latency_ms = 12.34
    return results


def undecided():
    why = "the interval crosses the limit"
    target = Target(name="ort-int8", status="error", undecided=True, reason=why)
    target.stages = [StageResult(name="engine", status="error", summary=why)]
    return with_drops(Results(verdict="error", reason=f"ort-int8: {why}", stages=["engine"], targets=[target]))
