"""Comparing two dump files or folders, with no model. Nothing here may import torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parity.commands.diff_pairs import check_patterns, pair_names, selected
from parity.compare.diff import KERNEL_FROM, check_limits, describe_type, diff_tensors
from parity.compare.diff_results import Diff, TensorDiff
from parity.compare.stats import check_real, piece_sums
from parity.compare.stats_sums import Sums, to_stats
from parity.core.errors import InputError
from parity.core.results import Finding, Verdict
from parity.core.tensors import Array, TensorSpec
from parity.io.catalogue import Catalogue, stage_in
from parity.stages.boxes import PIXEL_TOLERANCE, SCORE_TOLERANCE, compare_rows

ROW_PIXELS = {"decode": PIXEL_TOLERANCE, "nms": PIXEL_TOLERANCE, "restore": 1.0}
"""The stages whose rows come in any order, and how far a corner may move. Correct inverses round differently."""

MAX_ROWS = 50_000
"""Matching takes time with the square of the number of rows."""

_GREY_LEVELS = 1.5


@dataclass(frozen=True)
class DiffOptions:
    rtol: float | None = None
    atol: float | None = None
    detections: bool = False
    """Every tensor holds rows of detections, whatever its name."""
    pixels: float | None = None
    """How far a detection's corner may move."""
    score: float | None = None
    """How far a detection's score may change."""
    shape: tuple[int, ...] | None = None
    """Of headerless files, as is `dtype`. By default they take the other side's."""
    dtype: str | None = None


def diff_dumps(
    reference: Path, actual: Path, options: DiffOptions, renames: Mapping[str, str], only: Sequence[str]
) -> Diff:
    sides = left, right = Catalogue(reference), Catalogue(actual)
    pairs = pair_names(left, right, renames)
    check_patterns(only, [*left.entries, *right.entries])
    partners = set(pairs.values())
    lacking = [name for name in left.entries if name not in pairs and selected(name, only)]
    extra = [name for name in right.entries if name not in partners and selected(name, only)]
    tensors, elements = [], 0
    for name in (name for name in left.entries if name in pairs and selected(name, only)):
        stage = stage_in(name) or stage_in(pairs[name])
        rows = options.detections or stage in ROW_PIXELS
        a, b = _read_pair(sides, (name, pairs[name]), options, rows)
        elements += a.size
        found = _judge(name, stage, a, b, options, compiled=elements >= KERNEL_FROM)
        found.name, found.actual_name = name, "" if pairs[name] == name else pairs[name]
        tensors.append(found)
    counts = Counter[str](tensor.status for tensor in tensors)
    verdict, summary = _conclude(counts, len(lacking) + len(extra))
    faults = [(tensor.name, tensor.cause, tensor.summary) for tensor in tensors if tensor.status == "fail"]
    faults += [
        (name, None, f"only in {side.root}") for side, names in ((left, lacking), (right, extra)) for name in names
    ]
    findings = [
        Finding(target=str(actual), stage=stage_in(name) or "", cause=cause or "unknown", message=f"{name}: {words}")
        for name, cause, words in faults
    ]
    return Diff(
        verdict=verdict,
        summary=summary,
        reference=str(reference),
        actual=str(actual),
        findings=findings,
        tensors=sorted(tensors, key=lambda tensor: tensor.status != "fail"),
        only_in_reference=lacking,
        only_in_actual=extra,
        ignored=[str(path) for side in sides for path in side.ignored],
    )


def diff_detections(
    reference: Array, actual: Array, pixels: float, score: float, threshold: float | None = None
) -> TensorDiff:
    """Rows of x1, y1, x2, y2, score, class, in any order."""
    check_limits(pixels=pixels, score=score)
    check_real(reference.dtype, actual.dtype)
    wanted, got = as_rows(reference), as_rows(actual)
    if wanted is None or got is None:
        found = TensorDiff(status="fail", summary="detections are [N,6] rows of x1, y1, x2, y2, score, class")
    else:
        comparison = compare_rows(wanted, got, pixels=pixels, score=score, threshold=threshold)
        found = TensorDiff(
            status="fail" if comparison.problem else "skip" if comparison.empty else "pass",
            summary=comparison.problem or comparison.summary,
        )
        if comparison.pairs and (boxes := comparison.pairs["boxes"])[0].size:
            found.stats = to_stats(Sums.of(piece_sums(*boxes, compiled=False)))
    found.reference_type, found.actual_type = describe_type(reference), describe_type(actual)
    return found


def as_rows(tensor: Array) -> Array | None:
    """`[N,6]` or wider as float32, from that, a batch of one, or any empty tensor; else `None`."""
    if not tensor.size:
        return np.empty((0, max(tensor.shape[-1], 6)), np.float32)
    rows = tensor[0] if tensor.ndim == 3 and len(tensor) == 1 else tensor
    if rows.ndim != 2 or rows.shape[1] < 6:
        return None
    if len(rows) > MAX_ROWS:
        raise InputError(f"{len(rows):,} detections are past the limit of {MAX_ROWS:,}")
    return rows.astype(np.float32)


def _read_pair(sides: Sequence[Catalogue], names: Sequence[str], options: DiffOptions, rows: bool) -> list[Array]:
    """The side with a header is read first, and lends its shape and type to one without."""
    found: dict[int, Array] = {}
    for i in sorted((0, 1), key=lambda i: sides[i].entries[names[i]].vagueness):
        other = found.get(1 - i)
        shape: tuple[int | None, ...] | None = options.shape
        if shape is None and rows:
            shape = (None, other.shape[-1] if other is not None and other.ndim > 1 else 6)
        elif shape is None and (other is not None or options.dtype):
            shape = (None,) if other is None else other.shape
        dtype = options.dtype or ("float32" if other is None else other.dtype.name)
        found[i] = sides[i].read(names[i], None if shape is None else TensorSpec(names[i], dtype, shape))
    return [found[0], found[1]]


def _judge(name: str, stage: str | None, a: Array, b: Array, options: DiffOptions, compiled: bool) -> TensorDiff:
    try:
        if options.detections or (stage in ROW_PIXELS and _holds_detections(a)):
            pixels = ROW_PIXELS.get(stage or "", PIXEL_TOLERANCE) if options.pixels is None else options.pixels
            found = diff_detections(a, b, pixels, SCORE_TOLERANCE if options.score is None else options.score)
            if found.status != "fail":
                return found
            mixed_up = diff_tensors(a, b, compiled=False)
            return mixed_up if mixed_up.cause else found
        by_levels = stage == "preprocess" and options.atol is None and options.rtol is None and _holds_pixels(a)
        return diff_tensors(a, b, options.rtol, _GREY_LEVELS * _grey_level(a) if by_levels else options.atol, compiled)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _holds_detections(tensor: Array) -> bool:
    """A U-Net's `decode` is as wide as rows with extras, but holds only whole numbers, and its order matters."""
    if tensor.ndim > 1 and tensor.shape[-1] > 6 and tensor.size and (tensor.round() == tensor).all():
        return False
    return as_rows(tensor) is not None


def _holds_pixels(tensor: Array) -> bool:
    """Token ids and masks, in wider integers or bool, have no grey levels to be off by."""
    return bool(tensor.size) and (tensor.dtype.kind not in "biu" or tensor.dtype.name.endswith("int8"))


def _grey_level(image: Array) -> float:
    """One of 255 steps in a network's input, by which correct resizers differ: told from the range of its values."""
    low, high = float(image.min()), float(image.max())
    if not np.isfinite(high - low):
        return 0.0
    return 1.0 if max(high, -low) > 16 else max(high - low, 1.0) / 255


def _conclude(counts: Counter[str], unmatched: int) -> tuple[Verdict, str]:
    words = {"fail": "different", "pass": "matching", "skip": "empty"}
    parts = [f"{counts[status]:,} {word}" for status, word in words.items() if counts[status]]
    summary = ", ".join([*parts, f"{unmatched:,} unmatched"] if unmatched else parts)
    if not counts["pass"] + counts["fail"]:
        hint = "; pair names with --map" if unmatched else ""
        return "error", f"nothing was compared: {summary or 'no name was selected'}{hint}"
    return "fail" if counts["fail"] or unmatched else "pass", summary
