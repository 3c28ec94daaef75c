"""TensorRT 8.6, 10, 11 and TensorRT-RTX, told apart by what they offer and not by their versions."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from parity.backends.base import Engine, ProgramBackend, Source
from parity.backends.programs import program_graph
from parity.backends.tensorrt import build, library
from parity.backends.tensorrt.files import EngineFile, is_engine
from parity.core.case import PRECISIONS, Precision
from parity.core.devices import gpu_missing
from parity.core.errors import UnsupportedError, one_line
from parity.core.tensors import Array, to_numpy
from parity.stages.base import Execute, Stage


class TensorRTBackend(ProgramBackend):
    name = "tensorrt"
    precisions = PRECISIONS

    @classmethod
    def reads(cls, path: Path) -> bool:
        return is_engine(path)

    @classmethod
    def file_settings(cls, path: Path) -> dict[str, Any]:
        metadata = EngineFile.read(path).metadata
        names = metadata.get("names")
        found = {"imgsz": metadata.get("imgsz"), "names": list(names.values()) if isinstance(names, dict) else None}
        head = {"nms_free": metadata.get("end2end"), "keypoints": metadata.get("kpt_shape")}
        found["decode"] = {key: value for key, value in head.items() if value is not None}
        return {key: value for key, value in found.items() if value}

    def missing(self) -> str | None:
        if reason := gpu_missing():
            return reason
        if library.installed() is None:
            return "TensorRT is not installed"
        if find_spec("polygraphy") is None:
            return "Polygraphy is not installed; run python -m parity.install tensorrt"
        try:
            library.load()
        except (ImportError, OSError) as error:
            return f"TensorRT does not load ({one_line(error)})"
        return None

    def describe(self) -> str:
        return f"{library.product()} on {build.gpu()}"

    def default_precisions(self) -> tuple[Precision, ...]:
        return ("fp32", "fp16")

    def engine(self, source: Source, precision: Precision) -> Engine:
        from parity.backends.tensorrt.engine import BuiltEngine, FileEngine

        if source.native_file:
            return FileEngine(EngineFile.read(source.native_file), self.case)
        return BuiltEngine(self.recipe(source, precision))

    def recipe(self, source: Source, precision: Precision) -> build.Recipe:
        settings = self.case.tensorrt
        by_flags = settings.builder_flags and precision not in ("fp32", "tf32")
        if by_flags and (precision == "fp8" or not build.has_builder_flags()):
            raise UnsupportedError(
                f"{library.product()} has no builder flag that makes a float graph {precision.upper()}; "
                "leave `builder_flags` out, and the graph is converted instead"
            )
        graph = source.graph_at("fp32" if by_flags else precision)
        ranges = {spec.name: shapes for spec, shapes in zip(graph.inputs, source.input_ranges(), strict=True)}
        calibration = source.calibration_feeds() if by_flags and precision == "int8" != graph.precision else ()
        return build.Recipe(graph, precision, ranges, settings, calibration, self.case.calibrator)

    def stage_recipe(self, stage: Stage) -> build.Recipe:
        ranges = {entry.name: entry.shapes for entry in stage.program().inputs}
        return build.Recipe(program_graph(stage), "fp32", ranges)

    def compile(self, stage: Stage) -> Execute:
        from parity.backends.tensorrt.runner import Runner

        recipe = self.stage_recipe(stage)
        runner = Runner(recipe.plan(), specialise=False)  # Nearly every image brings a new shape.

        def execute(*arrays: Array) -> list[Array]:
            outputs = runner(dict(zip(recipe.ranges, arrays, strict=True)))
            return [to_numpy(outputs[spec.name]) for spec in recipe.graph.outputs]

        return execute


BACKEND = TensorRTBackend
