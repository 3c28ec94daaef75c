"""Evidence of changed results: the worst photos, with what each side found on them."""

from parity.core.evidence import Photo
from parity.core.results import Agreement, Target
from parity.core.tensors import Sample, Trace
from parity.measure.evidence.pictures import PHOTO_SIDE, Worst, jpeg, shrink
from parity.measure.evidence.results import annotate
from parity.stages.base import Pipeline

MOST_PHOTOS, PASSING_PHOTOS = 10, 3


class Gallery:
    """Watches one target's images go by, and holds photos of the worst alone."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._worst = Worst[tuple[str, Photo | None]](MOST_PHOTOS)

    def add(self, agreement: Agreement, sample: Sample, expected: Trace, actual: Trace) -> None:
        """`expected` and `actual` are finished traces."""
        if agreement.weight:
            self._worst.offer(
                agreement.cost, lambda: (sample.name, photograph(self._pipeline, sample, expected, actual))
            )

    def attach(self, target: Target, failing: bool) -> None:
        """Give the worst of the target's `images` their photos."""
        photos = dict(self._worst.items[: None if failing else PASSING_PHOTOS])
        for result in target.images:
            result.photo = photos.get(result.name)


def photograph(pipeline: Pipeline, sample: Sample, right: Trace, actual: Trace) -> Photo | None:
    """`None` for a sample that is not an image."""
    if not sample.image.size:
        return None
    photo = Photo(picture=jpeg(shrink(sample.image, PHOTO_SIDE)), size=sample.size)
    annotate(pipeline, photo, sample, right, actual)
    return photo
