"""Parity tells you why a model is worse in production than in PyTorch."""

import os

__version__ = "0.1.0"

# Both runtimes report their use to their makers unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
