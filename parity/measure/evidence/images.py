"""Evidence of changed results: the worst photos, with what each side found on them."""

from parity.core.evidence import Photo
from parity.core.results import ImageResult, Target
from parity.core.tensors import Sample, Trace
from parity.measure.evidence.pictures import PHOTO_SIDE, Worst, jpeg, shrink
from parity.measure.evidence.results import annotate
from parity.stages.base import Pipeline

MOST_PHOTOS, PASSING_PHOTOS = 10, 3


class Gallery:
    """Watches one target's images go by, and holds photos of the worst alone."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._worst = Worst[tuple[ImageResult, Photo | None]](MOST_PHOTOS)

    def add(self, result: ImageResult, sample: Sample, right: Trace, actual: Trace) -> None:
        """`right` and `actual` are finished traces, and `result` is their entry in the target's `images`."""
        result.summary = self._pipeline.describe(result.agreement)
        if result.agreement.weight:
            self._worst.offer(
                result.agreement.cost, lambda: (result, photograph(self._pipeline, sample, right, actual))
            )

    def attach(self, target: Target) -> None:
        """Give the worst entries their photos, once the target's status is known."""
        for result, photo in self._worst.items[: PASSING_PHOTOS if target.status == "pass" else None]:
            result.photo = photo


def photograph(pipeline: Pipeline, sample: Sample, right: Trace, actual: Trace) -> Photo | None:
    """`None` for a sample that is not an image."""
    if not sample.image.size:
        return None
    photo = Photo(picture=jpeg(shrink(sample.image, PHOTO_SIDE)), size=sample.size)
    annotate(pipeline, photo, sample, right, actual)
    return photo
