"""A target's drop in the task's metric, as every view gives it first."""

import re

from parity.core.results import Drop, Finding, Results, Target
from parity.core.words import plural

COLUMNS = "drop", "interval", "limit", "basis", "ms"
_VISIBLE = 0.0005
"""The least change of an input's results that is worth naming it for."""


def drop_of(target: Target) -> Drop | None:
    """Results that were saved without a `drop` have the gate's figures instead, or none."""
    if target.drop or not (gate := target.accuracy):
        return target.drop
    return Drop.of_gate(gate)


def input_noun(results: Results) -> str:
    counted = re.search(r"\bon [\d,]+ (\w+ )?(image|scene|photo)", results.headline)
    return "image" if counted or "preprocess" in results.stages else "input"


def decimal(value: float) -> str:
    return f"{round(value, 4) + 0.0:.4f}"  # Without the sign of a negative zero.


def rounded(value: float | None) -> str:
    """A time or a size."""
    return "" if value is None else f"{value:.3g}" if value < 100 else f"{value:.0f}"


def interval(low: float, high: float) -> str:
    return f"{decimal(low)} to {decimal(high)}"


def cells(target: Target) -> dict[str, str]:
    """By column; empty where the target has no such figure."""
    drop = drop_of(target)
    figures = [""] * 4
    if drop:
        limit = "" if drop.limit is None else f"{drop.limit:g}"
        figures = [decimal(drop.value), interval(drop.low, drop.high), limit, _basis(drop)]
    return dict(zip(COLUMNS, [*figures, rounded(target.latency_ms)], strict=True))


def columns(results: Results) -> list[str]:
    """Those that some target fills."""
    rows = [cells(target) for target in results.targets]
    return [name for name in COLUMNS if any(row[name] for row in rows)]


def legend(results: Results) -> str:
    """What the figures in `columns` mean."""
    drops = [drop for target in results.targets if (drop := drop_of(target))]
    parts = []
    if drops:
        metrics = " or ".join(dict.fromkeys(drop.metric for drop in drops))
        parts.append(f"The drop is in {metrics}, with its {drops[0].confidence:.0%} interval.")
    if not all(drop.measured for drop in drops):
        parts.append("Estimates use no labels.")
    if "ms" in columns(results):
        parts.append(f"ms is for one {input_noun(results)}.")
    return " ".join(parts)


def drop_text(target: Target, noun: str) -> str:
    """Such as `mAP50-95 drops by 0.0120 (90% interval 0.0080 to 0.0170; limit 0.02), estimated on 8 images`."""
    if not (drop := drop_of(target)):
        return ""
    change = f"{'rises' if round(drop.value, 4) < 0 else 'drops'} by {decimal(abs(drop.value))}"
    spread = f"{drop.confidence:.0%} interval{' of the drop' if change.startswith('rises') else ''}"
    limit = "" if drop.limit is None else f"; limit {drop.limit:g}"
    count = f" on {plural(drop.inputs, noun)}" if drop.inputs else ""
    return f"{drop.metric} {change} ({spread} {interval(drop.low, drop.high)}{limit}), {_basis(drop)}{count}"


def outputs_text(results: Results, target: Target) -> list[str]:
    """For a model with no stage but its network: how its outputs differ, and on which inputs most."""
    if results.stages != ["engine"] or not target.agreement:
        return []
    lines = [stage.summary for stage in target.stages if stage.name == "engine" and stage.summary != target.reason]
    changed = sorted(
        (one for one in target.images if one.agreement.loss >= _VISIBLE), key=lambda one: -one.agreement.cost
    )
    if changed and target.images[1:]:
        lines.append("changed most: " + ", ".join(one.name for one in changed[:3]))
    return list(filter(None, lines))


def _basis(drop: Drop) -> str:
    return "measured" if drop.measured else "estimated"


def inference(finding: Finding) -> str:
    """Empty for a finding that was seen, or proved by emulation alone."""
    if not finding.inferred:
        return ""
    share = finding.evidence.get("explained")
    return "inferred from the outputs" + ("" if share is None else f", explains {share:.0%} of their error")
