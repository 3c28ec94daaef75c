"""Fitting a recipe to the input that a target made of one image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, permutations, product

import cv2
import numpy as np

from parity.core.tensors import Array, Sample
from parity.diagnose.causes import resamplers, sources
from parity.diagnose.causes.locate import locate, pictures
from parity.diagnose.causes.recipe import Colour, Recipe, windows
from parity.diagnose.causes.resamplers import Resampler
from parity.diagnose.causes.sources import Recolouring
from parity.io.images import turned
from parity.stages.geometry import Placement
from parity.stages.preprocess import TOLERANCE_LEVELS, Preprocess

_ROWS, _COLUMNS = 20, 96
"""The grid on which a guess is tried, before it is replayed in full."""
_LUMA = np.array([0.114, 0.587, 0.299], np.float32)
_BLOCK = 16
_BLOCK_LEVELS = 8.0
"""How far two JPEG decoders differ on the mean colour of the odd block."""


def fit_recipe(
    stage: Preprocess, sample: Sample, tensor: Array, last: Recipe | None = None, decodes: bool = True
) -> Recipe | None:
    """The plainest recipe that reproduces `tensor`, if any does. `last`, another image's, is tried early.

    `decodes`: the target read the image's file itself, perhaps with another decoder.
    """
    known = [resamplers.expected(stage.settings)]
    known += [last.resampler] if last and last.resampler in resamplers.ALL and last.resampler not in known else []
    with np.errstate(all="ignore"):
        readings = list(pictures(stage, tensor))
        readings.sort(key=lambda reading: bool(last and reading[1] != last.misread))
        usual = stage.placement(sample.size)
        if readings[0][1] is None and readings[0][0].shape[:2] == usual.canvas:
            # Wrapped pixels cannot be located, and a wrong video range would pass for a normalisation.
            fit = _Fit(Recipe.of(stage, usual), sample, readings[0][0], decodes)
            if recipe := fit.decoded_otherwise([usual], known[:1], fitted=False) or fit.recoloured([usual]):
                return recipe
        for picture, misread in readings:
            for turn, placements in locate(stage, sample.image, picture):
                start = replace(Recipe.of(stage, placements[0]), turn=turn, misread=misread)
                if recipe := _Fit(start, sample, picture, decodes).search(placements, known, last):
                    return recipe
    return None


def rough_placement(stage: Preprocess, sample: Sample, tensor: Array) -> Placement | None:
    """Where the image seems to lie in a tensor that no recipe reproduces."""
    with np.errstate(all="ignore"):
        picture, _ = next(pictures(stage, tensor))
        return next((placements[0] for _, placements in locate(stage, sample.image, picture)), None)


def _fit_colour(right: Colour, levels: Array, values: Array) -> Colour | None:
    return next(_colours(right, levels, values, TOLERANCE_LEVELS), None)


def _colours(right: Colour, levels: Array, values: Array, tolerance: float) -> Iterator[Colour]:
    """The mappings from `[N,3]` levels to values that fit: the right one, another order, then a line per channel."""
    if len(levels) < 8:
        return
    x, y = levels.astype(np.float64), values.astype(np.float64)
    x_mean, y_mean = x.mean(0), y.mean(0)
    x, y = x - x_mean, y - y_mean
    covariance, spread = y.T @ x, np.einsum("ij,ij->j", x, x)
    slope = covariance / spread
    misfit = (np.einsum("ij,ij->j", y, y)[:, None] - slope * covariance) / slope**2 / len(x)
    if spread.min() > len(x) and not misfit.min(1).max() < tolerance**2:
        return
    orders = list(dict.fromkeys([right.order, right.order[::-1], *permutations(range(3))]))
    colours = [replace(right, order=order) for order in orders]
    # Normalising before a swap moves each channel's mean and deviation with it.
    colours.insert(2, Colour(right.order[::-1], right.gain[::-1], right.bias[::-1]))
    for order in orders:
        gain = slope[range(3), order]
        fitted = Colour(order, tuple(gain.tolist()), tuple((y_mean - gain * x_mean[list(order)]).tolist()))
        # A line that hardly differs from the right one would only be absorbing some other slight difference.
        ends = np.array([levels.min(0), levels.max(0)])
        if np.abs(replace(right, order=order).levels(fitted.apply(ends)) - ends).max() > tolerance / 2:
            colours.append(fitted)
    yield from (colour for colour in colours if np.abs(colour.levels(values) - levels).max() <= tolerance)


class _Fit:
    def __init__(self, start: Recipe, sample: Sample, picture: Array, decodes: bool) -> None:
        self.start, self.picture = start, picture
        self.image, self.jpeg = turned(sample.image, start.turn), decodes and sources.is_jpeg(sample.path)

    def search(self, placements: Sequence[Placement], known: Sequence[Resampler], last: Recipe | None) -> Recipe | None:
        """The `known` resamplers come first, with any decoder: on one image, a hand-written one may fit its noise."""
        recipe = self.first(placements, known)
        if recipe and recipe.colour.gain == self.start.colour.gain:
            return recipe
        recipe = self.recoloured(placements[:1]) or recipe or self.decoded_otherwise(placements[:10], known)
        if last and last.resampler not in resamplers.ALL:  # What took a long search on one image is tried early.
            recipe = recipe or self.warped()
        recipe = recipe or self.first(placements, [one for one in resamplers.ALL if one not in known]) or self.warped()
        return recipe or self.decoded_otherwise(placements[:1], [one for one in resamplers.COMMON if one not in known])

    def first(self, placements: Sequence[Placement], tried: Sequence[Resampler]) -> Recipe | None:
        return next(filter(None, map(self._verified, self._promising(placements, tried))), None)

    def _grid(self, placement: Placement, inset: int) -> tuple[Array, Array]:
        """Rows and columns of the resized image that stay on the canvas if it moves by a few pixels."""
        inner, _ = windows(placement)
        spans = [(part.start + inset, part.stop - 1 - inset) for part in inner]
        down, across = (
            np.unique(np.linspace(*(span if span[0] < span[1] else (part.start, part.stop - 1)), count).astype(np.intp))
            for span, part, count in zip(spans, inner, (_ROWS, _COLUMNS), strict=True)
        )
        return down, across

    def _at(self, placement: Placement, down: Array, across: Array) -> Array:
        rows = self.picture.take(down + placement.offset[0], 0, mode="clip")
        return rows.take(across + placement.offset[1], 1, mode="clip").reshape(-1, 3)

    def _promising(self, placements: Sequence[Placement], tried: Sequence[Resampler]) -> Iterator[Recipe]:
        groups = []
        for size, group in groupby(placements, lambda placement: placement.resized):
            alike = list(group)
            down, across = self._grid(alike[0], 4 + _edge(alike[0]))
            groups.append((size, down, across, [(one, self._at(one, down, across)) for one in alike]))
        for resampler in tried:
            for size, down, across, seen in groups:
                levels = resampler.resize(self.image, size, down)[:, across].reshape(-1, 3)
                for placement, values in seen:
                    if _fit_colour(self.start.colour, np.clip(levels, 0, 255), values) or (
                        levels.dtype.kind == "f" and _fit_colour(self.start.colour, levels, values)
                    ):
                        yield replace(self.start, placement=placement, resampler=resampler)

    def _both(self, recipe: Recipe, inset: int = 0) -> tuple[Array, Array]:
        """The resized image and the target's values, where they overlap."""
        inner, outer = windows(recipe.placement)
        image = recipe.recolouring.apply(self.image) if recipe.recolouring else self.image
        levels = recipe.resampler.resize(image, recipe.placement.resized, inner[0])[:, inner[1]]
        core = (slice(inset, -inset or None),) * 2
        return levels[core].astype(np.float32), self.picture[outer][core]

    def _verified(self, recipe: Recipe) -> Recipe | None:
        """`recipe` with its colours and padding, if it then reproduces every pixel."""
        edge = _edge(recipe.placement) if recipe.resampler.loose_edges else 0
        levels, values = (side.reshape(-1, 3) for side in self._both(recipe, edge))
        for version in (np.clip(levels, 0, 255), levels)[: 1 + recipe.resampler.loose_edges]:
            # The most colourful pixels tell the order of the channels, however few they are.
            chosen = np.r_[0 : len(levels) : 37, [np.abs(version[:, c] - version[:, c - 1]).argmax() for c in range(3)]]
            colour = _fit_colour(recipe.colour, version[chosen], values[chosen]) if len(levels) else None
            if colour and np.abs(colour.levels(values) - version).max() <= TOLERANCE_LEVELS:
                return self._padded(replace(recipe, colour=colour), edge)
        return None

    def _padded(self, recipe: Recipe, edge: int) -> Recipe | None:
        outside = np.ones(recipe.placement.canvas, bool)
        outside[tuple(slice(max(part.start - edge, 0), part.stop + edge) for part in windows(recipe.placement)[1])] = 0
        values = self.picture[outside]
        for colour in (recipe.colour, self.start.colour):  # Padding may be written after normalising.
            if np.abs(colour.levels(values) - recipe.stage.settings.pad_value).max(initial=0) <= TOLERANCE_LEVELS:
                return recipe
        levels = recipe.colour.levels(values)
        if (np.ptp(levels, axis=0) <= TOLERANCE_LEVELS).all():
            return replace(recipe, fill=tuple(levels[0].tolist()))
        # A sliver of varied "padding" is more likely the image's own edge, under a size that is wrong by one.
        return replace(recipe, fill=None) if outside.mean() > 2.5 / min(outside.shape) else None

    def warped(self) -> Recipe | None:
        """Bilinear, with the slope and intercept of each axis's positions fitted by Gauss-Newton."""
        placement = self.start.placement
        down, across = self._grid(placement, 4 + _edge(placement))
        wanted = self._at(placement, down, across).mean(1)
        y, x = (index.ravel() / len(index) for index in np.meshgrid(down, across, indexing="ij"))
        usual = np.array(
            [resamplers.half_pixel(*pair) for pair in zip(placement.source, placement.resized, strict=True)]
        )
        lines = usual.copy()

        def read(dy: float = 0, dx: float = 0) -> Array:
            positions = np.polyval(lines[0], down) + dy, np.polyval(lines[1], across) + dx
            return resamplers.sample(self.image, *positions).reshape(-1, 3)

        if not np.isfinite(wanted).all():
            return None
        for reach in (1, 0.5, 0.5, 0.25, 0.1, 0.1, 0.05, 0.05):
            levels = read()
            dy, dx = ((read(*d) - read(*-d)).mean(1) / (2 * reach) for d in reach * np.eye(2))
            terms = np.column_stack([dy * y, dy, dx * x, dx, levels, np.ones_like(y)])
            solution = np.linalg.lstsq(terms, wanted, rcond=None)[0]
            step = np.nan_to_num(solution[:4] / solution[4:7].sum()).reshape(2, 2) / [len(down), 1]
            lines += np.clip(step, [-0.01, -2], [0.01, 2])
        middle = (np.array(placement.resized) - 1) / 2
        shift = (lines - usual)[:, 0] * middle + (lines - usual)[:, 1]
        name = f"bilinear, read {shift[0]:+.2f} rows and {shift[1]:+.2f} columns of the source from where it should be"
        if np.abs(shift).max() < 0.005:
            name = "bilinear, at a scale that is not that of the rounded size"
        # A warp about the canvas's centre maps it to the source's centre, at one scale for both axes.
        centre = (np.array(placement.canvas) - 1) / 2 - placement.offset
        apart = lines[:, 0] * centre + lines[:, 1] - (np.array(placement.source) - 1) / 2
        scale = np.divide(placement.source, placement.canvas).max()
        unrounded = bool(np.abs(apart).max() < 0.02 and np.allclose(lines[:, 0], scale, 5e-4))
        resampler = resamplers.along(name, lambda axis, *_: (lines[axis, 0], lines[axis, 1]))
        recipe = self.first([placement], [resampler])
        return recipe and replace(recipe, unrounded=unrounded)

    def decoded_otherwise(
        self, placements: Sequence[Placement], tried: Sequence[Resampler], fitted: bool = True
    ) -> Recipe | None:
        """As another JPEG decoder would give it. Unless `fitted`, only with the right channels and normalisation."""
        for resampler, placement in product(tried, placements) if self.jpeg else ():
            recipe = replace(self.start, placement=placement, resampler=resampler, other_decoder=True)
            levels, values = self._both(recipe)
            means = (_block_means(side).reshape(-1, 3) for side in (levels, values))
            for colour in (
                _colours(recipe.colour, next(means), next(means), _BLOCK_LEVELS) if fitted else [recipe.colour]
            ):
                if _same_but_for_chroma(levels, colour.levels(values)) and not self._video_fits_better(recipe, colour):
                    return self._padded(replace(recipe, colour=colour), 0)
        return None

    def _ranked(self, placement: Placement, colour: Colour) -> tuple[float, Recolouring]:
        """The video conversion that comes closest, and its error as a share of the error without one."""
        levels, values = (_block_means(side) for side in self._both(replace(self.start, placement=placement)))
        seen = colour.levels(values)
        errors = [np.square(one.apply(levels).clip(0, 255) - seen).mean() for one in sources.VIDEO]
        plain = (seen - levels).var((0, 1)).mean()  # A decoder may round down.
        return float(min(errors) / plain), sources.VIDEO[int(np.argmin(errors))]

    def _video_fits_better(self, recipe: Recipe, colour: Colour) -> bool:
        """On a dull image, a wrong matrix changes as little as a decoder does."""
        return self._ranked(recipe.placement, colour)[0] < 0.25

    def recoloured(self, placements: Sequence[Placement]) -> Recipe | None:
        """With a video's colours, or signed pixels. A video's colour planes may have had half the resolution."""
        right = self.start.colour
        for placement, colour in product(placements, (right, replace(right, order=right.order[::-1]))):
            recipe = replace(self.start, placement=placement, colour=colour)
            plain, values = self._both(recipe)
            seen = colour.levels(values)
            if not seen.size or np.abs(seen - plain).max() <= TOLERANCE_LEVELS:
                return None
            if seen.min() < -TOLERANCE_LEVELS and not recipe.stage.settings.antialias:
                levels, _ = self._both(recipe := replace(recipe, recolouring=sources.SIGNED))
                fits = np.abs(seen - levels).max() <= TOLERANCE_LEVELS
            else:
                share, recolouring = self._ranked(placement, colour)
                recipe = replace(recipe, recolouring=recolouring)
                # Where colours saturate, their half resolution shows in the brightness too.
                fits = share < 0.005 or (share < 0.25 and _same_but_for_chroma(self._both(recipe)[0], seen))
            if fits:
                return self._padded(recipe, 0)
        return None


def _block_means(picture: Array) -> Array:
    return cv2.resize(picture, [max(n // _BLOCK, 1) for n in picture.shape[1::-1]], interpolation=cv2.INTER_AREA)


def _same_but_for_chroma(levels: Array, seen: Array) -> bool:
    """Decoders differ in how they enlarge the colour planes, and some round down. They agree on each pixel's
    brightness, and on the mean colour wherever no sharp edge of colour lies on a block's border."""
    error = seen - levels
    unclipped = (np.minimum(seen, levels).min(2) > 8) & (np.maximum(seen, levels).max(2) < 247)
    luma, blocks = error @ _LUMA, np.abs(_block_means(error))
    bias = float(luma[unclipped].mean()) if unclipped.any() else 0.0
    spread = np.abs(luma[unclipped] - bias) if unclipped.any() else np.zeros(1)
    brightness = abs(bias) < 1.25 and spread.mean() < 0.6 and (spread > 2.5).mean() < 1e-3 and np.abs(luma).max() < 24
    return bool(brightness and np.quantile(blocks, 0.95) < 2.5 and blocks.max() < 2 * _BLOCK_LEVELS)


def _edge(placement: Placement) -> int:
    """How many resized pixels at each side read from beyond the source's outermost pixel centres."""
    return int(np.ceil(2 * max(placement.gain)))


def blind_spots(stage: Preprocess, sample: Sample) -> set[str]:
    """The faults that this image cannot show."""
    placement, coarse = stage.placement(sample.size), sample.image[::8, ::8].astype(np.int16)
    hidden = {
        "channel-order (none has colour)": np.abs(coarse[..., 0] - coarse[..., 2]).max() <= 2,
        "resize-sampling (none is resized)": placement.resized == placement.source,
        "padding, stretch or pad-offset (all have the input's proportions)": placement.resized == placement.canvas
        and stage.settings.fit == "letterbox",
    }
    return {words for words, is_hidden in hidden.items() if is_hidden}
