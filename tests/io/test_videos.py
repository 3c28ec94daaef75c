"""Ordinary input: a video, and a JPEG that is cut short."""

import cv2
import numpy as np
import pytest

from parity.core.errors import InputError
from parity.families.yolov8 import YoloV8
from parity.io.images import read_image


def test_a_video_gives_frames_from_all_of_its_length(tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (64, 48))
    for number in range(100):
        writer.write(np.full((48, 64, 3), 2 * number, np.uint8))
    writer.release()
    samples = YoloV8().find_samples(str(tmp_path / "clip.mp4"))
    assert len(samples) == 32 and samples.names[:2] == ["clip_000000", "clip_000051"]
    assert all(abs(sample.image.mean() - 2 * int(sample.name[5:])) < 6 for sample in samples)


def test_a_broken_video_is_named(tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"not a video")
    with pytest.raises(InputError, match=r"clip\.mp4: not a readable video"):
        YoloV8().find_samples(str(tmp_path / "clip.mp4"))


@pytest.mark.parametrize("share", [0.999, 0.6])
def test_a_jpeg_that_is_cut_short_reads_as_in_opencv(photos, tmp_path, share):
    content = min(photos.glob("*.jpg")).read_bytes()
    (path := tmp_path / "cut.jpg").write_bytes(content[: int(len(content) * share)])
    np.testing.assert_array_equal(read_image(path), cv2.imread(str(path)))
