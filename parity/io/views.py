"""Further views of a photo, which give a few photos the weight of more."""

import zlib

import cv2
import numpy as np

from parity.core.tensors import Sample

_SHARES = 0.65, 0.9
"""Of each side, for a crop or a shrunk copy. Further from 1, the objects would no longer be like the user's."""


def view(sample: Sample, index: int) -> Sample:
    """View 0 is the sample itself, and view 1 its mirror image. The others are cropped or shrunk in turn.

    A view is the same every time, and has the sample's proportions.
    """
    if not index:
        return sample
    image, (height, width) = sample.image[:, ::-1] if index % 4 in (1, 2) else sample.image, sample.size
    if index > 1:
        generator = np.random.default_rng([zlib.crc32(sample.name.encode()), index])
        share = generator.uniform(*_SHARES)
        rows, columns = max(1, round(height * share)), max(1, round(width * share))
        top, left = (int(generator.integers(spare + 1)) for spare in (height - rows, width - columns))
        if index % 2:
            # Copies fill the rest. A plain border would be unlike any real input, and would hold nothing to compare.
            small = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA)
            image = cv2.copyMakeBorder(small, top, height - rows - top, left, width - columns - left, cv2.BORDER_WRAP)
        else:
            image = image[top : top + rows, left : left + columns]
    return Sample(f"{sample.name}, view {index}", sample.path, np.ascontiguousarray(image))
