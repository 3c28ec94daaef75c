"""Checking a target's final results, in the task's own units."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from parity.core.results import Agreement, Drop, ImageResult, Target
from parity.measure.drop import estimate_with_views
from parity.measure.records import Record, Recorder, Side
from parity.verdict.drop import RUN_LIMIT, views_wanted
from parity.verdict.policy import Policy
from parity.verdict.threshold import score_problems

_FINE = ("", "fp32", "tf32", "fp16")
"""Precisions whose outputs are held to limits of their own."""
_TIE_NOISE, _TIE_INPUTS = 2e-5, 8


class ResultsProblem(NamedTuple):
    message: str = ""
    fix: str = ""


def list_inputs(target: Target, recorder: Recorder, agreements: Mapping[str, Agreement]) -> None:
    describe = recorder.reference.pipeline.describe
    target.images = [ImageResult(name=name, agreement=x, summary=describe(x)) for name, x in agreements.items()]
    target.agreement = sum(agreements.values(), Agreement()) if agreements else None


def check_results(
    target: Target, recorder: Recorder, records: Mapping[str, Record], policy: Policy, side: Side | None
) -> ResultsProblem:
    """Give `target` its drop, and say what is wrong with its results. Further views run through `side`, if given."""
    if not any(record.agreement.weight for record in records.values()):
        return ResultsProblem()
    expected = {name: record.expected for name, record in records.items() if record.expected}
    at_threshold = score_problems(recorder.metric, expected, {name: x.predictions for name, x in records.items()})
    settled = side is None or bool(at_threshold) or not policy.trusts_drop(target.precision)

    def wanted(drop: Drop) -> int:
        return 0 if settled else views_wanted(drop, policy.max_drop)

    terms = {name: record.drop_terms for name, record in records.items() if record.drop_terms is not None}
    target.drop = estimate_with_views(recorder, side or Side(), terms, wanted)
    target.drop.limit = policy.max_drop
    target.notes += recorder.metric.remarks(np.concatenate(list(terms.values())))
    if target.drop.value > policy.max_drop and target.precision in _FINE and _hangs_on_ties(recorder, records, policy):
        target.drop = None
        target.notes.append(
            "no drop was estimated: the reference has tied scores here, so rounding decides its results"
        )
        # With a `side`, its outputs are within their limits, and ties decide which of its scores are kept too.
        return ResultsProblem(*(at_threshold[0].message, at_threshold[0].fix) if at_threshold and not side else ())
    message = policy.judge_results(target.drop, target.precision, [problem.message for problem in at_threshold])
    return ResultsProblem(message, at_threshold[0].fix if message and at_threshold else "")


def _hangs_on_ties(recorder: Recorder, records: Mapping[str, Record], policy: Policy) -> bool:
    """Whether noise far below any precision's costs the reference much of the limit, as with untrained weights."""
    reference, generator, terms = recorder.reference, np.random.default_rng(0), []
    for sample in reference.samples.only(list(records)[:_TIE_INPUTS]):
        outputs = reference.outputs(feeds := reference.feeds(sample))
        noisy = {
            name: x * generator.normal(1, _TIE_NOISE, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
            for name, x in outputs.items()
        }
        terms.append(recorder.of_outputs(sample, feeds, outputs, noisy).drop_terms)
    return (
        recorder.metric.expected_drop(np.concatenate([x for x in terms if x is not None]))
        > max(policy.max_drop, RUN_LIMIT) / 4
    )
