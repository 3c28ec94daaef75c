"""Each stage on one sample, with host arrays in and out, through the batched kernels."""

from functools import singledispatch

from parity.backends.cuda.classes import pixel_classes, top_classes
from parity.backends.cuda.decode import decode
from parity.backends.cuda.heads import layout
from parity.backends.cuda.letterbox import letterbox, restore
from parity.backends.cuda.masks import masks
from parity.backends.cuda.nms import nms
from parity.backends.cuda.rows import Rows
from parity.core.errors import UnsupportedError
from parity.core.tensors import Sample, StageFunction, Tensors, Trace, first, to_numpy
from parity.stages.base import Stage
from parity.stages.classes import TopFive
from parity.stages.decode import Decode
from parity.stages.function import FunctionDecode
from parity.stages.masks import Masks
from parity.stages.nms import Nms
from parity.stages.pixels import PixelClasses
from parity.stages.preprocess import Preprocess
from parity.stages.restore import Restore


@singledispatch
def stage_function(stage: Stage) -> StageFunction:
    raise UnsupportedError(f"there is no CUDA kernel for {type(stage).__name__}, this family's {stage.name} stage")


@stage_function.register
def _preprocess(stage: Preprocess) -> StageFunction:
    return lambda sample, trace: {stage.name: to_numpy(letterbox([sample.image], stage))}


@stage_function.register
def _decode(stage: Decode) -> StageFunction:
    layout(stage.head)  # Refuses a head that has no kernel.
    return lambda sample, trace: {stage.name: decode(list(trace["engine"].values()), stage).to_host()[0]}


@stage_function.register
def _function_decode(stage: FunctionDecode) -> StageFunction:
    def run(sample: Sample, trace: Trace) -> Tensors:
        return {stage.name: decode(stage.head.decoded(list(trace["engine"].values())), stage.rest).to_host()[0]}

    return run


@stage_function.register
def _nms(stage: Nms) -> StageFunction:
    return lambda sample, trace: {stage.name: nms(_rows(trace["decode"]), stage.settings, stage.columns).to_host()[0]}


@stage_function.register
def _restore(stage: Restore) -> StageFunction:
    def run(sample: Sample, trace: Trace) -> Tensors:
        return {
            stage.name: restore(
                _rows(trace["nms"]), [stage.preprocess.placement(sample.size)], stage.columns
            ).to_host()[0]
        }

    return run


@stage_function.register
def _masks(stage: Masks) -> StageFunction:
    def run(sample: Sample, trace: Trace) -> Tensors:
        rows, prototypes = stage.operands(trace)
        return {stage.name: to_numpy(masks(Rows.from_host([rows]), prototypes, stage)[0])}

    return run


@stage_function.register
def _pixel_classes(stage: PixelClasses) -> StageFunction:
    return lambda sample, trace: {stage.name: to_numpy(pixel_classes(first(trace["engine"]), stage)[0])}


@stage_function.register
def _top_classes(stage: TopFive) -> StageFunction:
    return lambda sample, trace: {stage.name: to_numpy(top_classes(first(trace["engine"]), stage)[0])}


def _rows(tensors: Tensors) -> Rows:
    return Rows.from_host([first(tensors)])
