import os

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", OMP_WAIT_POLICY="PASSIVE")
