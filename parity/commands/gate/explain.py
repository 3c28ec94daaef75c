"""From a failed gate to its cause: the checks of a plain run, on the images that changed most."""

from dataclasses import replace

from parity.commands.target import check_target
from parity.core.errors import ParityError
from parity.core.results import Finding, Target
from parity.diagnose.dumper import dump_trace
from parity.execute.plan import CANDIDATES, DUMPS, TargetPlan
from parity.io.out import OutFolder
from parity.models.reference import Reference


def explain(
    reference: Reference, plan: TargetPlan, out: OutFolder, target: Target, images: list[str], failure: Finding
) -> list[Finding]:
    """The findings, causes first. Gives `target` its stages, layers and images."""
    narrowed = reference.variant(samples=reference.samples.only(images))
    narrowed.known_failure = failure.message if failure.stage == "engine" else ""
    if reference.case.gate.engine_only and plan.backend not in (DUMPS, CANDIDATES):
        plan = replace(plan, stages=("engine",))
    try:
        for sample in narrowed.samples:
            dump_trace(out, "reference", sample.name, narrowed.trace(sample))
        outcome = check_target(narrowed, plan, out)
    except ParityError as error:
        target.notes.append(f"the cause was not looked for: {error}")
        return [failure]
    checked = outcome.target
    target.stages[:0] = checked.stages
    target.images, target.layers, target.coverage = checked.images, checked.layers, checked.coverage
    target.notes += [note for note in checked.notes if note not in target.notes]
    target.notes.append(f"stages and layers were checked on {len(images)} images, among them those that changed most")
    causes = [finding for finding in outcome.findings if failure.message not in finding.message]
    named = [finding for finding in causes if finding.layer or finding.cause != "unknown"]
    if not named and failure.stage == "engine":
        failure.fix = "Run `parity repair`, or deploy at a higher precision." if target.precision != "fp32" else ""
    return [*named, failure, *(finding for finding in causes if finding not in named)]
