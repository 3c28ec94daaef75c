"""Which check judges which stage."""

from collections.abc import Sequence

from parity.diagnose.causes.pool import EXACT, Slack
from parity.diagnose.checks.causes import CauseCheck
from parity.diagnose.checks.inputs import InputCheck
from parity.diagnose.checks.network import ReferenceNetwork
from parity.diagnose.checks.rows import RowsCheck


def check_for(
    network: ReferenceNetwork, span: Sequence[str], slack: Slack = EXACT, decodes: bool = False
) -> CauseCheck:
    """For a span that ends in any stage but the engine. `decodes`: the target read the image's file itself."""
    pipeline = network.reference.pipeline
    if (output := pipeline.output(span[-1])) == "image":
        return InputCheck(network, decodes)
    return (RowsCheck if output == "detections" else CauseCheck)(pipeline, span, slack)
