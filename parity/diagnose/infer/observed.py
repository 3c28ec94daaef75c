"""What is known of an engine that shows no layers."""

from dataclasses import dataclass

from parity.core.tensors import Sample, Tensors


@dataclass(frozen=True)
class Observed:
    """One input through the engine."""

    sample: Sample
    feeds: Tensors
    """What went in, as the reference takes it."""
    outputs: Tensors
    """What came out, in the reference's order and layout."""
