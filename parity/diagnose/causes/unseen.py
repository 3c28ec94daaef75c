"""Finding a fault of a preprocess that was not dumped, by running the network on each convention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from parity.core import cache
from parity.core.errors import ParityError
from parity.core.tensors import Array, Sample
from parity.diagnose.causes import resamplers, sources
from parity.diagnose.causes.recipe import INTERLEAVED, PLANAR, Colour, Recipe, centred, layout_cause
from parity.diagnose.causes.resamplers import Resampler
from parity.diagnose.causes.sources import Recolouring
from parity.io.images import exif_turn
from parity.stages.geometry import Placement, place
from parity.stages.preprocess import Preprocess

_STRIDE = 32
_DEPTH = 3
_GAIN = 4.0
"""A convention is named only if it shrinks the distance this many times."""
_LUCK = 4000.0
"""Each guess is one more draw of noise. Of 40, one in 100 runs comes this many times closer to a lone box."""
_USUAL_SIDES = (224, 256, 320, 384, 416, 480, 512, 640, 768, 800, 960, 1024, 1280)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SCALINGS = ((1, (0,) * 3, (1,) * 3), (255, *_IMAGENET), (255, (0.5,) * 3, (0.5,) * 3), (255, (0,) * 3, (1,) * 3))


@dataclass(frozen=True)
class Guess:
    """Conventions for every image. `None` and `False` stand for the reference's."""

    swapped: bool = False
    scaling: tuple[Any, ...] | None = None
    fit: str | None = None
    position: str | None = None
    rounding: Callable[[float], int] | None = None
    """Of the resized sides."""
    rectangle: bool = False
    fill: float | None = None
    resampler: Resampler | None = None
    turn: int | str | None = None
    misordered: bool = False
    size: tuple[int, int] | None = None
    recolouring: Recolouring | None = None
    signed: bool = False
    """The resized image passes through signed bytes."""
    decoder: Callable[[Sample], Array] | None = None
    """A sound one, so it is no cause."""

    def recipe(self, stage: Preprocess, sample: Sample) -> Recipe:
        settings = stage.settings
        if self.scaling:
            settings = structs.replace(settings, **dict(zip(("divisor", "mean", "std"), self.scaling, strict=True)))
        colour = Colour.of(settings)
        turn = _stored_turn(sample) if isinstance(self.turn, str) else self.turn or 0
        recipe = Recipe.of(stage, self._placement(stage, sample.size[::-1] if turn % 2 else sample.size))
        misread = sources.wrap_cause("pixels pass through a signed byte") if self.signed else None
        if self.misordered:
            misread = layout_cause(stage, INTERLEAVED if settings.layout == "nchw" else PLANAR)
        return replace(
            recipe,
            colour=replace(colour, order=colour.order[::-1]) if self.swapped else colour,
            fill=recipe.fill if self.fill is None else (self.fill,) * 3,
            resampler=self.resampler or recipe.resampler,
            turn=turn,
            misread=misread,
            recolouring=self.recolouring,
        )

    def _placement(self, stage: Preprocess, source: tuple[int, int]) -> Placement:
        settings = structs.replace(stage.settings, fit=self.fit, crop_fraction=1.0) if self.fit else stage.settings
        at = place(source, self.size or stage.size, settings)
        if self.rounding and settings.fit != "stretch":
            gain = (min if settings.fit == "letterbox" else max)(np.divide(at.canvas, source) / settings.crop_fraction)
            height, width = (max(self.rounding(n * gain + 1e-9), 1) for n in source)
            at = replace(at, resized=(height, width), offset=centred((height, width), at.canvas))
        if self.rectangle:
            rows, columns = (n + (side - n) % _STRIDE for n, side in zip(at.resized, at.canvas, strict=True))
            at = replace(at, canvas=(rows, columns), offset=centred(at.resized, (rows, columns)))
        spare = np.subtract(at.canvas, at.resized)
        offsets = {"start": 0 * spare, "end": spare, "centre": spare // 2, "rounded up": -(-spare // 2)}
        offsets["rounded"] = np.rint(spare / 2).astype(int)
        return replace(at, offset=tuple(offsets[self.position].tolist())) if self.position in offsets else at

    def tensor(self, stage: Preprocess, sample: Sample) -> Array:
        recipe = self.recipe(stage, sample)
        picture = recipe.render(sources.decoded(self.decoder, sample))
        if self.signed:
            levels = recipe.colour.levels(picture)
            picture = recipe.colour.apply(levels - 256 * (levels > 127.5))
        planes = np.ascontiguousarray(picture.transpose(2, 0, 1))
        declared, other = (planes, picture) if stage.settings.layout == "nchw" else (picture, planes)
        return np.ascontiguousarray(other.reshape(declared.shape) if self.misordered else declared, np.float32)[None]


def _stored_turn(sample: Sample) -> int:
    """The turn that undoes the EXIF tag's. A mirrored turn undoes itself."""
    turn = exif_turn(sample.path)
    return turn if turn >= 4 else -turn % 4


def _moves(stage: Preprocess, slight: bool) -> Iterator[dict[str, Any]]:
    """The commonest first. `slight` leaves out those that would change the results much."""
    yield from ({"decoder": decoder} for decoder in sources.DECODERS)
    yield {"swapped": True}
    yield {"turn": "stored"}
    yield from ({"position": position} for position in ("start", "centre"))
    yield from ({"fit": fit} for fit in ("stretch", "letterbox", "crop"))
    if not slight:
        yield from ({"scaling": scaling} for scaling in _SCALINGS)
        yield {"misordered": True}
    if stage.settings.fit == "letterbox":
        yield from ({"fill": fill} for fill in (0, 128, 255))
        yield {"rectangle": True}
    yield from ({"position": position} for position in ("rounded up", "rounded"))
    yield from ({"rounding": rounding} for rounding in (int, round))
    yield {"rounding": round, "position": "rounded up"}
    yield from ({"resampler": resampler} for resampler in resamplers.COMMON)
    yield from ({"recolouring": recolouring} for recolouring in sources.COMMON)
    if not slight:
        yield from ({"size": (side, side)} for side in _USUAL_SIDES if side <= 2 * max(stage.size))
        yield {"signed": True}
        yield {"position": "end"}
        yield from ({"turn": turn} for turn in range(1, 8))


class RecipeSearch:
    """`distance(i, recipe, tensor)` is how far the target's dump for sample `i` is from what that input leads to."""

    def __init__(
        self, stage: Preprocess, samples: Sequence[Sample], distance: Callable[[int, Recipe, Array], float]
    ) -> None:
        self.stage, self.samples, self._distance = stage, samples, distance
        self._known: dict[str, float] = {}

    def on(self, guess: Guess, index: int) -> float:
        """Two guesses that make the same input cost one run of the network."""
        sample = self.samples[index]
        tensor = guess.tensor(self.stage, sample)
        if (key := cache.digest(index, tensor)) not in self._known:
            try:
                self._known[key] = self._distance(index, guess.recipe(self.stage, sample), tensor)
            except ParityError:  # The reference cannot run at that shape.
                self._known[key] = np.inf
        return self._known[key]

    def overall(self, guess: Guess) -> float:
        return float(np.mean([self.on(guess, index) for index in range(len(self.samples))]))

    def best(self, exact: float, noise: float, results: float) -> Guess | None:
        """A guess that brings the distance down to `noise` on every sample. The first sample leads, then the worst.

        `results` is how many boxes the distances rest on.
        """
        guess, start = Guess(), self.overall(Guess())
        for depth in range(_DEPTH):
            lead = int(np.argmax([self.on(guess, index) for index in range(len(self.samples))])) if depth else 0
            now = self.on(guess, lead)
            tried = []
            for move in _moves(self.stage, slight=now < noise):
                tried.append((self.on(other := replace(guess, **move), lead), other))
                if tried[-1][0] <= exact < now:
                    break
            tried.sort(key=lambda entry: entry[0])
            # On one image, two conventions may give the same input, or come equally close by chance.
            close = [other for found, other in tried[:3] if found < 0.9 * now and found <= 1.5 * tried[0][0] + exact]
            if not close or self.overall(better := min(close, key=self.overall)) > 0.9 * self.overall(guess):
                break
            guess = self._with_fitted_fill(better, exact) if better.fill != guess.fill else better
            if self.overall(guess) <= exact:
                break
        if guess == Guess(decoder=guess.decoder):  # It blames nothing, so luck does no harm.
            return guess if self.overall(guess) < start / 2 else None
        guess = self._pruned(guess, exact)
        gain = _GAIN if start > noise else max(_GAIN, _LUCK ** (1 / results))
        # A convention must do much better than each sound decoder, whose noise it may only resemble.
        sound = min((Guess(decoder=one) for one in (None, *sources.DECODERS)), key=self.overall)
        if guess != Guess() and self.overall(guess) <= min(noise, self.overall(sound) / gain):
            return guess
        return sound if self.overall(sound) < start / 2 else None

    def _with_fitted_fill(self, guess: Guess, exact: float) -> Guess:
        for step in (64, 32, 16, 8, 4, 2, 1):
            if self.on(guess, 0) <= exact:
                break
            fills = np.clip((guess.fill or 0) + np.array([0, -step, step]), 0, 255).tolist()
            guess = min((replace(guess, fill=fill) for fill in fills), key=lambda other: self.on(other, 0))
        return guess

    def _pruned(self, guess: Guess, exact: float) -> Guess:
        """Without each convention that does not earn its place."""
        for name, usual in vars(Guess()).items():
            plainer = replace(guess, **{name: usual})
            if plainer != guess and self.overall(plainer) <= _GAIN * self.overall(guess) + exact:
                guess = plainer
        return guess
