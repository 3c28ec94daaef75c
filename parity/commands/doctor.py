"""What can run on this machine."""

from parity.backends import BACKENDS
from parity.core import cache
from parity.core.case import Case
from parity.core.devices import gpu_missing, gpu_name
from parity.core.libraries import BUILDS, clashes
from parity.families import FAMILIES

_EXTRAS = {"ultralytics": "yolo", "onnxslim": "slim", "distributed": "cluster", "pycuda": "pycuda"}


def examine_machine() -> list[tuple[str, bool, str]]:
    rows = [("GPU", not gpu_missing(), gpu_missing() or str(gpu_name()))]
    for name in BACKENDS.names():
        backend = BACKENDS.load(name)(Case(family=""))
        reason = backend.missing()
        rows.append((name, not reason, reason or f"{backend.describe()}; {', '.join(backend.default_precisions())}"))
    rows += [("installation", False, clash) for clash in clashes()]
    for library, extra in _EXTRAS.items():
        found = cache.version(*BUILDS.get(library, [library]))
        rows.append((library, bool(found), found or f"not installed; run python -m parity.install {extra}"))
    return [*rows, ("families", True, ", ".join(FAMILIES.names())), ("cache", True, str(cache.root().parent))]
