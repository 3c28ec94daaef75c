"""ONNX's own reference evaluator, as a backend."""

import onnx
from onnx.reference import ReferenceEvaluator

from parity.backends.base import Engine, ProgramBackend
from parity.backends.programs import program_graph


class EvaluatorEngine(Engine):
    precision = "fp32"

    def __init__(self, graph):
        self.graph, self.inputs = graph, graph.inputs
        self.evaluator = ReferenceEvaluator(graph.model)

    def run(self, feeds):
        return self.probe([])(feeds)

    def probe(self, tensors):
        names = [*self.evaluator.output_names, *tensors]
        return lambda feeds: dict(zip(names, self.evaluator.run(names, feeds), strict=True))


class Evaluator(ProgramBackend):
    name = "evaluator"
    precisions = ("fp32",)

    def missing(self):
        return None

    def describe(self):
        return f"ONNX {onnx.__version__}, cpu"

    def default_precisions(self):
        return self.precisions

    def engine(self, source, precision):
        return EvaluatorEngine(source.graph_at(precision))

    def compile(self, stage):
        engine = EvaluatorEngine(program_graph(stage))
        names = [spec.name for spec in engine.inputs]
        return lambda *arrays: list(engine.run(dict(zip(names, arrays, strict=True))).values())
