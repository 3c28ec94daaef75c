"""A repair from start to finish: measure the model, name its faults, search, verify, and write the files."""

from functools import partial
from itertools import islice

from parity.commands.repair.run import RepairOutcome
from parity.commands.repair.runtime import ENOUGH_IMAGES, RepairRuntime, Verified
from parity.commands.repair.setup import RepairSetup
from parity.core.case import QUANTISED
from parity.core.errors import ParityError
from parity.core.paths import atomic, write_atomically
from parity.core.repair import Culprit, FloatLayer, Repair
from parity.core.results import Finding
from parity.diagnose.repair.cost import multiply_adds, share_run_in
from parity.diagnose.repair.plans import Plan, fp8_plan, half_plan, int8_plan
from parity.diagnose.repair.recipes import recipes, trtexec_command
from parity.diagnose.repair.search import LEAST_SHARE, FloatLayerSearch
from parity.diagnose.stale import foreign_names, foreign_ranges
from parity.execute.plan import TargetPlan
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.quantise import default_layers, insert
from parity.graph.storage import is_large, save_graph
from parity.io.calibration_cache import is_cache
from parity.io.out import OutFolder
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy

REPAIRED = "repaired.onnx"

_BLAMED_EXAMPLES = _STUDIED_EXAMPLES = 8
_ATTEMPTS = 4
"""Each further try on the held-out images makes them a little less unseen."""
_FASTER = 1.05
"""A smaller gain is within the noise of timing."""


def check_repair(reference: Reference, plan: TargetPlan, out: OutFolder, ort_defaults: bool = False) -> RepairOutcome:
    setup, precision, goal = RepairSetup(reference, plan.precision), plan.precision, reference.case.max_drop
    graph, runtime = setup.graph, RepairRuntime(setup, plan)
    original = _original(setup, ort_defaults)
    try:
        before: Verified | None = runtime.verify(original)
    except ParityError as error:  # Such as Q/DQ that TensorRT rejects, which the repair mends too.
        before = None
        setup.notes.append(f"the model before its repair did not run: {error}")
    given = ort_defaults or reference.job.artifact or is_cache(reference.case.calibration)
    culprits = _culprits(setup, original) if given and (before is None or before.figures.drop > goal) else []

    costs = multiply_adds(graph, setup.feeds[0])
    search = FloatLayerSearch(_plan(setup, runtime, costs), runtime.measure, costs, goal)
    tried = {}
    for count in islice(search.candidates(), _ATTEMPTS):
        tried[count] = runtime.verify(search.plan.build(search.kept(count)))
        if tried[count].figures.leaves_room(goal):
            break
    count, after = min(tried.items(), key=lambda attempt: attempt[1].figures.drop)
    search.point(count).chosen = True

    kept, total = search.kept(count), sum(costs.values()) or 1
    share = (
        None
        if after.target.emulated or precision not in QUANTISED
        else share_run_in(precision, after.subject.engine, costs)
    )
    compared = [after, before] if before else [after]
    for one in compared:
        one.figures.megabytes = _megabytes(one.graph)
    repair = Repair(
        met=after.figures.drop <= goal,
        summary="",
        precision=precision,
        max_drop=goal,
        share=search.share(count) if share is None else share,
        share_measured=share is not None,
        runtime=runtime.form.runtime,
        float_latency_ms=runtime.time(compared),
        float_megabytes=_megabytes(graph),
        culprits=culprits,
        changes=search.plan.changes,
        float_layers=[
            FloatLayer(name=name, module=_module(reference, name), share=costs.get(name, 0) / total) for name in kept
        ],
        search_images=len(setup.judge.examples),
        calibration_images=len(setup.feeds),
        curve=search.curve,
        before=before.figures if before else None,
        after=after.figures,
    )
    repair.summary = summary(repair)
    if (point := search.point(count)).latency_ms:  # It has now been timed for longer.
        point.latency_ms = after.figures.latency_ms
    if plan.backend == "tensorrt":
        repair.build_command = trtexec_command(
            str(out.claim(REPAIRED)), str(out.claim(REPAIRED).with_suffix(".engine"))
        )

    user = repair.runtime if precision == "int8" else f"a runtime that has {precision.upper()}"
    models = {REPAIRED: (f"Deploy this with {user}" if repair.met else "The nearest model found", after.graph)}
    models["float.onnx"] = "The float model, whose nodes the lists name", graph
    if ort_defaults:
        models["original.onnx"] = "The model before its repair", original
    texts = recipes(graph, kept, precision, runtime.form)
    for name, (_, model) in models.items():
        _write_model(out, name, model)
    for name, (_, text) in texts.items():
        write_atomically(out.claim(name), text.encode())
    repair.files = {name: purpose for name, (purpose, _) in (*models.items(), *texts.items())}

    target = after.target
    target.notes += setup.notes
    if len(tried) > 1:
        target.notes.append(f"{len(tried)} candidates were tried, as the first was not well within the goal")
    if after.figures.images < ENOUGH_IMAGES:
        target.notes.append(
            f"the drop is a rough estimate from {after.figures.images} images; labels need 128 images or more"
        )
    findings = []
    if not repair.met:
        fix = "Raise --max-drop, give more images, or deploy at a higher precision."
        if after.figures.estimated_drop <= goal:
            fix = "The estimate is within the goal, and labels on so few images are noisy: give more images."
        elif count == search.most:
            fix += f" The search leaves at least {LEAST_SHARE:.0%} of the multiply-adds in {precision.upper()}."
        findings.append(Finding(target=target.name, stage="engine", message=repair.summary, fix=fix))
    if target.drop and after.figures.accuracy is None:  # Labels, where there are any, are held to the goal instead.
        target.drop.limit = goal
    stage = StageEvidence(name="engine", summary=repair.summary, agreement=target.agreement)
    target = decide(Evidence(target=target, stages=[stage], findings=findings), Policy(max_drop=goal))
    study = setup.study(_STUDIED_EXAMPLES) if precision in QUANTISED else None
    return RepairOutcome(target, findings, repair, study)


def _plan(setup: RepairSetup, runtime: RepairRuntime, costs: dict[str, int]) -> Plan:
    graph, judge, precision = setup.graph, setup.judge, setup.precision
    if precision == "fp16" or precision == "bf16":
        return half_plan(graph, setup.feeds, judge, costs, precision)
    if precision == "fp8":
        return fp8_plan(graph, setup.calibration.ranges["minmax", setup.calibration.images], judge, costs)
    return int8_plan(
        graph, setup.feeds, runtime.form, judge, runtime.measure, costs, partial(runtime.prices, costs=costs)
    )


def _megabytes(graph: Graph) -> float:
    return round((graph.outline.ByteSize() + sum(array.nbytes for array in graph.weights.values())) / 1e6, 2)


def _write_model(out: OutFolder, name: str, graph: Graph) -> None:
    weights = out.claim(f"{name}.data").name if is_large(graph) else ""
    with atomic(out.claim(name)) as scratch:
        save_graph(graph, scratch, weights)


def _original(setup: RepairSetup, ort_defaults: bool) -> Graph:
    """The model to repair."""
    reference, graph, precision = setup.reference, setup.graph, setup.precision
    if ort_defaults:
        return quantise_with_defaults(graph, setup.feeds)
    source = ModelSource(reference)
    if source.calibration_cache or (source.deployed and source.deployed.precision == precision):
        return source.graph_at(precision)
    if precision == "fp16" or precision == "bf16":
        return to_float_type(graph, precision)
    ranges = setup.calibration.ranges[reference.case.calibrator, setup.calibration.images]
    return insert(graph, default_layers(graph), ranges, precision)


def _culprits(setup: RepairSetup, original: Graph) -> list[Culprit]:
    reference, judge, source = setup.reference, setup.judge, ModelSource(setup.reference)
    cache = source.calibration_cache
    stale = None
    if cache:
        floats = source.deployed or reference.graph
        stale = foreign_names(floats, cache, "") or foreign_ranges(floats, cache, judge.feeds(floats), "")
    if stale:
        findings = [stale]
    elif setup.laid_out_alike(original):
        from parity.diagnose.blame import blame

        examples = judge.examples[:_BLAMED_EXAMPLES]
        findings = blame(reference.graph, original, reference.pipeline, examples, judge.device).findings
    else:
        return []
    return [
        Culprit(layer=f.layer, module=_module(reference, f.layer), cause=f.cause, message=f.message) for f in findings
    ]


def _module(reference: Reference, layer: str | None) -> str | None:
    node = reference.graph.by_name.get(layer or "")
    return None if node is None else reference.module_pairs.owners.get(node.output[0]) or None


def summary(repair: Repair) -> str:
    """People lower the precision for speed, so a model that gains none says so first."""
    after, goal, name = repair.after, repair.max_drop, repair.precision.upper()
    assert after
    figure = f"the estimated drop is {after.estimated_drop:.4f}"
    if after.accuracy is not None and after.reference_accuracy is not None:
        measured = after.reference_accuracy - after.accuracy
        change = f"{'rises' if measured < 0 else 'drops'} by {abs(measured):.4f}"
        figure = f"{after.metric} {change} (estimated drop: {after.estimated_drop:.4f})"
    verdict = f"Within the goal of {goal:g}" if repair.met else f"MISSED the goal of {goal:g}"
    share = f"{repair.share:.1%} of the multiply-adds {'run' if repair.share_measured else 'are written'} in {name}"
    text = f"{verdict}: {figure} on {after.images} held-out images, and {share}."
    if after.latency_ms is None or repair.float_latency_ms is None:
        return (
            f"{text} It was verified in emulation, so its speed is not known." if "emulated" in after.runtime else text
        )
    times, speed = (
        f"{after.latency_ms:.3g} ms against {repair.float_latency_ms:.3g}",
        repair.float_latency_ms / after.latency_ms,
    )
    if speed < _FASTER:
        return f"No faster than float on this machine ({times}). {text}"
    return f"{text} It is {speed:.1f} times as fast as float ({times})."
