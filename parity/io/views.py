"""Further views of a photo, which give a few photos the weight of more."""

import cv2
import numpy as np

from parity.core.tensors import Sample


def view(sample: Sample, index: int) -> Sample:
    """View 0 is the sample itself; the others are flipped, cropped or shrunk, the same way every time."""
    if not index:
        return sample
    generator, (height, width) = np.random.default_rng(index), sample.size
    image = sample.image[:, ::-1] if index % 2 else sample.image
    if index > 1:
        share = generator.uniform(0.55, 0.85)
        rows, columns = max(1, round(height * share)), max(1, round(width * share))
        top, left = generator.integers(height - rows + 1), generator.integers(width - columns + 1)
        if index % 4 < 3:
            image = image[top : top + rows, left : left + columns]
        else:
            small, image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA), np.full_like(image, 114)
            image[top : top + rows, left : left + columns] = small
    return Sample(f"{sample.name}, view {index}", sample.path, np.ascontiguousarray(image))
