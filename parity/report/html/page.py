"""Putting the report together."""

import base64
import hashlib
from collections.abc import Iterable

import msgspec

from parity.core.accuracy import STAGE as GATE
from parity.core.results import Finding, Results
from parity.core.words import plural, some
from parity.report import drops
from parity.report.html import words
from parity.report.html.payload import named_layers, payload, place_of, places_of
from parity.report.html.render import render, source
from parity.report.statuses import run_status, stage_status, target_status

_SCRIPTS = (
    "elements",
    "plot",
    "layer_chart",
    "layer_detail",
    "layer_table",
    "layers",
    "photo",
    "images",
    "curve",
    "main",
)


def report_page(results: Results) -> str:
    script = source(*(f"scripts/{name}.js" for name in _SCRIPTS))
    numbers = {target.name: number for number, target in enumerate(results.targets)}

    def link(finding: Finding) -> str | None:
        """To the finding's layer, or its layers, or else its stage. A layer that was not compared has no place."""
        if (number := numbers.get(finding.target)) is None:
            return None
        target = results.targets[number]
        if (place := place_of(finding, target)) is not None:
            return f"#t{number}-layer-{place}"
        if finding.layer or named_layers(finding):
            index = next(index for index, other in enumerate(results.findings) if other is finding)
            return f"#t{number}-finding-{index}" if not finding.layer and places_of(finding, target) else None
        if finding.stage == GATE and target.accuracy:
            return f"#t{number}-accuracy"
        stages = [stage.name for stage in words.stages(target)]
        return f"#t{number}" + (f"-stage-{stages.index(finding.stage)}" if finding.stage in stages else "")

    def layer_links(finding: Finding) -> dict[str, str | None]:
        """Each layer that it speaks of, and where the page shows it."""
        number = numbers.get(finding.target)
        places = {} if number is None else places_of(finding, results.targets[number])
        return {name: f"#t{number}-layer-{places[name]}" if name in places else None for name in named_layers(finding)}

    return render(
        "report.html",
        results=results,
        verdict=words.verdict(results),
        leading=words.leading_target(results),
        link=link,
        layer_links=layer_links,
        plural=plural,
        some=some,
        words=words,
        drops=drops,
        noun=drops.input_noun(results),
        stage_status=stage_status,
        run_status=run_status,
        target_status=target_status,
        gate=GATE,
        shown=sum(map(words.has_evidence, results.targets)),
        axis=Axis,
        uri=lambda jpeg: "data:image/jpeg;base64," + base64.b64encode(jpeg).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no `<` in it, no name can end the element that holds it.
        data=msgspec.json.encode(payload(results)).decode().replace("<", "\\u003c"),
    )


class Axis:
    """Places values along the width of a table's bars, which always includes zero."""

    def __init__(self, values: Iterable[float | None]) -> None:
        known = [0.0, *(value for value in values if value is not None)]
        self._low, self._span = min(known), max(known) - min(known) or 1

    def __call__(self, value: float) -> str:
        return f"{2 + 96 * (value - self._low) / self._span:.2f}%"
