"""Repair ONNX Runtime's default INT8 of YOLOv8n from coco128, without labels, and score it on coco_val158.

    PARITY_TEST_DATA=... python -m benchmarks.repair [--limit 8] [--score]

The search runs on the GPU if there is one. `--score` adds mAP50-95 by pycocotools for the float model, the repaired
one, Parity's plain INT8, and Ultralytics' recipe (ONNX Runtime's quantiser on the convolutions only).
"""

import argparse
import contextlib
import io
import os
import tempfile
import time
from pathlib import Path

from benchmarks.measure import data
from parity import api
from parity.core.devices import gpu_name
from parity.core.tensors import first
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.session import Session
from parity.graph.storage import save_graph
from parity.models.job import Job
from parity.models.reference import Reference


def convolutions_only(reference):
    others = [node.name for node in reference.graph.nodes if node.op_type not in ("Conv", "Gemm", "MatMul")]
    return quantise_with_defaults(reference.graph, reference.calibration_feeds(), nodes_to_exclude=others)


def score(graph, reference, folder):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # Q/DQ as written: on a CPU without VNNI, fused INT8 kernels would add an error of their own.
    session, rows = Session(graph, entries={"session.disable_quant_qdq": "1"}), []
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "annotations" / "instances_val2017.json")
        categories = sorted(truth.getCatIds())
        ids = {image["file_name"]: image["id"] for image in truth.imgs.values()}
        for sample in reference.samples:
            feeds = reference.feeds(sample)
            trace = {"preprocess": feeds, "engine": session.run(reference.graph_feeds(feeds))}
            for x1, y1, x2, y2, value, kind in first(reference.pipeline.finish(sample, trace)["restore"]).tolist():
                where = {"image_id": ids[sample.path.name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                rows.append(where | {"category_id": categories[int(kind)], "score": value})
        evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, help="images to search and verify on (default: all 128)")
    parser.add_argument("--score", action="store_true")
    parser.add_argument("--out", type=Path, help="keep the repair's files here")
    arguments = parser.parse_args()
    case = {"weights": data("models/yolov8n.pt"), "images": data("coco128/images/train2017")}
    with tempfile.TemporaryDirectory() as scratch:
        folder, reference = Path(scratch), Reference(Job.of("yolov8", **case))
        out = arguments.out or folder / "out"
        save_graph(quantise_with_defaults(reference.graph, reference.calibration_feeds()), folder / "default.onnx")
        started, used = time.perf_counter(), time.process_time()
        results = api.repair("yolov8", onnx=folder / "default.onnx", limit=arguments.limit, out=out, **case)
        seconds = f"{time.perf_counter() - started:.1f} s ({time.process_time() - used:.1f} CPU s)"
        print(f"repair on {gpu_name() or f'{os.cpu_count()} cores'}: {seconds}")
        print(results.repair.summary if results.repair else results.reason, flush=True)
        if arguments.score:
            for_map = {"score_threshold": 0.001, "multi_label": True}
            val = data("coco_val158")
            scoring = Reference(Job.of("yolov8", weights=case["weights"], images=val / "images", decode=for_map))
            graphs = {
                "repaired": Graph.load(out / "repaired.onnx"),
                "convolutions only": convolutions_only(reference),
                "Parity's INT8": reference.converted("int8"),
                "float": reference.graph,
            }
            for name, graph in graphs.items():
                print(f"{name}: mAP50-95 {score(graph, scoring, val):.4f}", flush=True)


if __name__ == "__main__":
    main()
