"""Which metric scores which type of pipeline."""

from functools import singledispatch

from parity.accuracy.boxes import BoxMetric
from parity.accuracy.classes import ClassMetric
from parity.accuracy.geometry import OrientedMetric, PoseMetric
from parity.accuracy.masks import MaskMetric
from parity.accuracy.metric import Metric
from parity.accuracy.pixels import PixelMetric
from parity.accuracy.tasks import task_metric
from parity.core.case import Case
from parity.stages.base import Pipeline
from parity.stages.classes import ClassPipeline
from parity.stages.detection import DetectionPipeline, OrientedPipeline, PosePipeline
from parity.stages.instances import InstancePipeline
from parity.stages.pixels import PixelPipeline


@singledispatch
def metric_for(pipeline: Pipeline, case: Case) -> Metric:
    """Another package's pipeline may register its own."""
    return task_metric(pipeline, case)


metric_for.register(DetectionPipeline, BoxMetric)
metric_for.register(PosePipeline, PoseMetric)
metric_for.register(OrientedPipeline, OrientedMetric)
metric_for.register(InstancePipeline, MaskMetric)
metric_for.register(ClassPipeline, ClassMetric)
metric_for.register(PixelPipeline, PixelMetric)
