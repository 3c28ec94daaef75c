"""The pytest front, and assertions for your own tests."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parity.testing.assertions import assert_detections_match, assert_tensors_close

__all__ = ["assert_detections_match", "assert_tensors_close"]


def __getattr__(name: str) -> object:
    # On demand, since every pytest run imports this package for its plugin.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from parity.testing import assertions

    return getattr(assertions, name)
