"""From causes to findings, each with what it costs in final results."""

from collections import Counter
from collections.abc import Sequence

from parity.core.results import Agreement, Finding
from parity.diagnose.causes.base import Cause
from parity.stages.base import Pipeline


def unknown_cause(span: Sequence[str], evidence: str, likeliest: str | None = None) -> Cause:
    if len(span) == 1:
        fix = "Compare the two dumps with `parity diff`, and try the images that `parity probes` writes."
        return Cause(span[0], "unknown", f"no known convention reproduces it; {evidence}", fix)
    message = (
        f"the fault lies somewhere from {span[0]} to {span[-1]}, and no known convention reproduces it; {evidence}"
    )
    fix = f"Dump {' and '.join(span[:-1]) if len(span) < 4 else 'the earlier stages'} too, to narrow it down."
    fix += " If the engine is INT8, FP8 or BF16, say so with --precision." * ("engine" in span)
    fix += " If the difference is slight, PNG images rule out your JPEG decoder." * ("preprocess" in span)
    return Cause(likeliest or span[-1], "unknown", message, fix)


def _cost(pipeline: Pipeline, agreement: Agreement, shared: bool) -> str:
    """The end of a finding's message. An object that gets another class counts as lost."""
    counts, subject = Counter(agreement.counts), "with the other faults here, this" if shared else "this"
    total, lost = counts.total() - counts["new"], counts["lost"] + counts["reclassified"]
    if not counts:
        return ""
    if pipeline.unit != "detections":
        return f"; {subject} changes {total - counts['kept']:,} of {total:,} {pipeline.unit}"
    effects = [f"loses {f'{lost:,}' if lost else 'none'} of {total:,} detections"]
    effects[0] += f" ({counts['reclassified']:,} to another class)" * bool(counts["reclassified"])
    verbs = {"moved": "moves", "rescored": "rescores", "reshaped": "reshapes", "new": "adds"}
    effects += [f"{verb} {counts[change]:,}" for change, verb in verbs.items() if counts[change]]
    if (masks := agreement.parts.get("masks")) and masks.loss >= 0.005:
        effects.append(f"takes {masks.loss:.1%} off the masks' IoU")
    return f"; {subject} {', '.join(effects)}"


def to_findings(
    target: str,
    causes: Sequence[Cause],
    pipeline: Pipeline,
    agreement: Agreement,
    images: list[str],
    span: Sequence[str],
) -> list[Finding]:
    shared = {"images": images[:20], "stages": list(span), "changes": agreement.counts, "loss": agreement.loss}
    return [
        Finding(
            target=target,
            stage=cause.stage,
            cause=cause.name,
            message=cause.message + _cost(pipeline, agreement, len(causes) > 1),
            fix=cause.fix,
            evidence=cause.fitted | shared,
        )
        for cause in sorted(causes, key=lambda cause: pipeline.order.index(cause.stage))
    ]
