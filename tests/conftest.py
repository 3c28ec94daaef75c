import os
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", OMP_WAIT_POLICY="PASSIVE")
os.environ.setdefault("PARITY_CACHE", str(Path(__file__).parent.parent / ".parity_cache"))
