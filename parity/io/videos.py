"""Taking images from a video."""

from pathlib import Path

import cv2
import numpy as np

from parity.core import cache
from parity.core.errors import InputError
from parity.io.images import MAX_PIXELS

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".wmv"})
FRAMES = 32


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def frames(path: Path) -> dict[str, Path]:
    """Up to `FRAMES` evenly spaced frames as PNG files, by the video's name and the frame's number from 0.

    They come in an order whose first few are spread over the whole video too, for `--limit`.
    """
    status = path.stat()
    key = cache.digest(str(path.resolve()), status.st_size, status.st_mtime_ns)
    files = sorted(cache.folder("frames", key, lambda folder: _extract(path, folder)).glob("*.png"))
    order = sorted(range(len(files)), key=lambda index: f"{index:08b}"[::-1])
    return {f"{path.stem}_{files[index].stem}": files[index] for index in order}


def _extract(path: Path, folder: Path) -> None:
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
        raise InputError(f"{path}: its frames have more than the limit of {MAX_PIXELS:,} pixels")
    count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    position, written = 0, 0
    # A stream that does not tell its length gives its first frames.
    for number in np.unique(np.linspace(0, count - 1 if count > 0 else FRAMES - 1, FRAMES).astype(int)).tolist():
        if number != position:
            capture.set(cv2.CAP_PROP_POS_FRAMES, number)
        read, image = capture.read()
        if not read:
            break
        (folder / f"{number:06}.png").write_bytes(cv2.imencode(".png", image)[1].tobytes())
        position, written = number + 1, written + 1
    if not written:
        raise InputError(f"{path}: not a readable video; it is corrupt, or OpenCV lacks its codec")
