"""Our own CUDA kernels, in `kernels/`. This module imports neither torch nor CUDA until it must."""

from importlib.util import find_spec

from parity.backends.base import Backend, Engine, Source
from parity.core import cache
from parity.core.case import Precision
from parity.core.devices import gpu_missing, gpu_name
from parity.core.errors import UnsupportedError
from parity.core.tensors import StageFunction
from parity.stages.base import Stage


def missing() -> str | None:
    """Why kernels cannot run on this machine, or `None` if they can."""
    if reason := gpu_missing():
        return reason
    if not (find_spec("cuda") and find_spec("cuda.core")):
        return "cuda.core is not installed; python -m parity.install cuda"
    return None


class CudaBackend(Backend):
    name = "cuda"
    precisions = ("fp32", "int8")

    def missing(self) -> str | None:
        return missing()

    def describe(self) -> str:
        return f"cuda.core {cache.version('cuda-core')} on {gpu_name()}"

    def default_precisions(self) -> tuple[Precision, ...]:
        return ("fp32",)

    def engine(self, source: Source, precision: Precision) -> Engine:
        from parity.backends.cuda.engine import CudaEngine

        graph = source.graph_at(precision) if precision in self.precisions else None
        if graph is None or graph.precision not in self.precisions:
            asked = precision if graph is None else graph.precision
            raise UnsupportedError(f"the CUDA kernels run fp32 and int8, not {asked}")
        return CudaEngine(graph)

    def stage(self, stage: Stage) -> StageFunction:
        from parity.backends.cuda.stages import stage_function

        return stage_function(stage)


BACKEND = CudaBackend
