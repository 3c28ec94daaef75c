"""`annotate`, under the name that plugins import it by."""

from parity.measure.evidence.results import annotate

__all__ = ["annotate"]
