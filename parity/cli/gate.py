"""`parity gate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from parity.cli.shared import STAGE_OPTIONS, TARGET_OPTIONS, conclude, with_case_options, work
from parity.core.errors import InputError
from parity.core.options import GATE_OPTIONS

_HELP = {option.name: option.help for option in GATE_OPTIONS}


@with_case_options(
    *TARGET_OPTIONS,
    *STAGE_OPTIONS,
    max_drop="The accuracy that a target may lose. Default: 0.01.",
    out="Gets index.html, results.json, junit.xml and summary.md. Default: reports/<case>.",
)
def gate(
    baseline: Annotated[str | None, typer.Option(metavar="FILE", help=_HELP["baseline"])] = None,
    update_baseline: Annotated[bool, typer.Option("--update-baseline", help=_HELP["update_baseline"])] = False,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help=_HELP["cluster"])] = None,
    max_class_drop: Annotated[
        float | None, typer.Option(metavar="DROP", help="What any one class may lose. Default: 0.1.")
    ] = None,
    floor: Annotated[
        list[str] | None, typer.Option(metavar="FIGURE=VALUE", help="The least that a figure may be, as mAP50=0.5.")
    ] = None,
    waterfall: Annotated[bool, typer.Option("--waterfall", help="Measure each stage's drop even on a pass.")] = False,
    engine_only: Annotated[
        bool, typer.Option("--engine-only", help="Run each target's network between the reference's stages.")
    ] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run the reference again.")] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write OUT/junit.xml here too.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write OUT/summary.md here too.")] = None,
    **options: Any,
) -> None:
    """Fail if accuracy on a data set drops by more than --max-drop."""
    from parity import api
    from parity.report.gate import show_gate

    if malformed := [entry for entry in floor or () if "=" not in entry]:
        raise InputError(f"--floor {malformed[0]}: name the figure too, as in --floor mAP50-95=0.35")
    table: dict[str, Any] = {"floors": dict(entry.rsplit("=", 1) for entry in floor or ())}
    table |= {key: True for key, value in {"waterfall": waterfall, "engine_only": engine_only}.items() if value}
    table |= {"cache": False} if no_cache else {}
    table |= {} if max_class_drop is None else {"max_class_drop": max_class_drop}
    options |= {"baseline": baseline, "cluster": cluster, "gate": table}
    results = work(api.gate, update_baseline=update_baseline, junit=junit, markdown=markdown, **options)
    conclude(results, options, lambda screen: show_gate(screen, results))
