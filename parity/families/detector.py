"""Any other detector: the user's function turns its outputs into boxes and scores."""

import inspect
from pathlib import Path

import numpy as np

from parity.core import cache
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.tensors import TensorSpec
from parity.families import grids
from parity.families.ultralytics import UltralyticsFamily
from parity.io.code import load_object
from parity.stages.function import FunctionHead, FunctionPipeline, SplitHead, boxes_and_scores


class Detector(UltralyticsFamily):
    name = "detector"
    stages = ("preprocess", "engine", "decode", "nms", "restore")

    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        return bool(case.decode.function) or case.family.lower() == self.name

    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> FunctionPipeline:
        if not (label := case.decode.function):
            raise InputError('the family `detector` needs function = "file.py:decode" under [decode] in a case file')
        if not callable(function := load_object(label)):
            raise InputError(f"{label} is not a function")
        shapes, random = grids.shapes_of(outputs), np.random.default_rng(0)
        trial = boxes_and_scores(function, label, [random.random(shape, np.float32) for shape in shapes])
        source = Path(function.__code__.co_filename if inspect.isfunction(function) else "")
        version = cache.digest(*trial, source if source.is_file() else "")
        head = FunctionHead(shapes, label, version, SplitHead(tuple(array.shape for array in trial)), function)
        assert case.imgsz
        if case.names and len(case.names) != head.classes:
            raise InputError(
                f"{label} returns scores for {head.classes} classes, but there are {len(case.names)} `names`"
            )
        return FunctionPipeline(case, case.imgsz, head)


FAMILY = Detector
