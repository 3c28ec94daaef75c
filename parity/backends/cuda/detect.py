"""A batch of a detector's outputs to its final rows, without leaving the GPU."""

from collections.abc import Sequence

from parity.backends.cuda.decode import decode
from parity.backends.cuda.letterbox import restore
from parity.backends.cuda.nms import nms
from parity.backends.cuda.rows import Rows
from parity.core.tensors import DeviceArray
from parity.stages.detection import DetectionPipeline
from parity.stages.geometry import Placement


def detect(outputs: Sequence[DeviceArray], pipeline: DetectionPipeline, placements: Sequence[Placement]) -> Rows:
    """Raises `UnsupportedError` for a head that has no kernel."""
    kept = nms(decode(outputs, pipeline.decode), pipeline.nms.settings, pipeline.columns)
    return restore(kept, placements, pipeline.columns)
