"""Which metric scores each task of a model that fits no family."""

from collections.abc import Callable

from parity.accuracy.choices import ChoiceMetric, TokenMetric
from parity.accuracy.embeddings import EmbeddingMetric
from parity.accuracy.metric import Metric
from parity.accuracy.outputs import FunctionMetric, OutputMetric
from parity.core.case import Case
from parity.stages import tasks
from parity.stages.base import Pipeline

_METRICS: dict[type[Pipeline], Callable[[Pipeline, Case], Metric]] = {
    tasks.LabelPipeline: ChoiceMetric,
    tasks.TokenPipeline: TokenMetric,
    tasks.EmbeddingPipeline: EmbeddingMetric,
    tasks.FunctionPipeline: FunctionMetric,
}


def task_metric(pipeline: Pipeline, case: Case) -> Metric:
    return _METRICS.get(type(pipeline), OutputMetric)(pipeline, case)
