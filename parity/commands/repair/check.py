"""A repair from start to finish: measure the model, name its faults, search, verify, and write the files."""

from itertools import islice

from parity.commands.repair.run import RepairOutcome
from parity.commands.repair.setup import RepairSetup
from parity.core.case import Precision
from parity.core.errors import ParityError, UnsupportedError
from parity.core.paths import atomic, write_atomically
from parity.core.progress import track
from parity.core.repair import Culprit, FloatLayer, Repair, Verification
from parity.core.results import Finding, Target
from parity.core.tensors import all_finite
from parity.diagnose.blame import blame
from parity.diagnose.judge import Tally
from parity.diagnose.repair.cost import multiply_adds
from parity.diagnose.repair.plans import half_plan, quantised_plan
from parity.diagnose.repair.recipes import recipes
from parity.diagnose.repair.search import LEAST_SHARE, FloatLayerSearch
from parity.diagnose.stale import foreign_names, foreign_ranges
from parity.execute.plan import TargetPlan
from parity.execute.subject import RuntimeSubject
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.graph.ort_defaults import quantise_with_defaults
from parity.graph.quantise import default_layers, insert
from parity.graph.storage import is_large, save_graph
from parity.io.out import OutFolder
from parity.measure.scoring import score
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy

_BLAMED_EXAMPLES = 8
_ATTEMPTS = 4
"""Each further try on the held-out images makes them a little less unseen."""
_ENOUGH_IMAGES = 30
"""On fewer, an accuracy measured with labels is mostly chance, and the estimate is the steadier figure."""


def check_repair(reference: Reference, plan: TargetPlan, out: OutFolder, ort_defaults: bool = False) -> RepairOutcome:
    setup, precision, goal = RepairSetup(reference, plan.precision), plan.precision, reference.case.max_drop
    graph, judge = setup.graph, setup.judge
    original = _original(setup, ort_defaults)
    try:
        before: Verification | None = _verify(setup, original, plan)[1]
    except ParityError as error:  # Such as Q/DQ that TensorRT rejects, which the repair mends too.
        before = None
        setup.notes.append(f"the model before its repair did not run: {error}")
    culprits = _culprits(setup, original) if before is None or before.drop > goal else []

    costs = multiply_adds(graph, setup.feeds[0])
    if precision == "fp16" or precision == "bf16":
        study, steps = None, half_plan(graph, setup.feeds, judge, costs, precision)
    else:
        study, steps = setup.study(), quantised_plan(graph, setup.calibration, judge, costs, precision)
    search = FloatLayerSearch(steps, judge, costs, goal)
    tried = []
    for count in islice(search.candidates(), _ATTEMPTS):
        tried.append((count, *_verify(setup, steps.build(search.kept(count)), plan)))
        if tried[-1][2].leaves_room(goal):
            break
    count, target, after = min(tried, key=lambda attempt: attempt[2].drop)

    kept, share, met = search.kept(count), search.share(count), after.drop <= goal
    total = sum(costs.values()) or 1
    models = {"repaired.onnx": ("the repaired model" if met else "the nearest model found", steps.build(kept))}
    models["float.onnx"] = "the float model whose nodes the lists name", graph
    if ort_defaults:
        models["original.onnx"] = "the model before its repair", original
    texts = recipes(graph, kept, precision)
    for name, (_, model) in models.items():
        _write_model(out, name, model)
    for name, (_, text) in texts.items():
        write_atomically(out.claim(name), text.encode())
    repair = Repair(
        met=met,
        summary=_summary(after, goal, share, precision),
        precision=precision,
        max_drop=goal,
        share=share,
        culprits=culprits,
        changes=steps.changes,
        float_layers=[
            FloatLayer(name=name, module=_module(reference, name), share=costs.get(name, 0) / total) for name in kept
        ],
        search_images=len(judge.examples),
        calibration_images=len(setup.feeds),
        curve=search.curve,
        before=before,
        after=after,
        files={name: purpose for name, (purpose, _) in (*models.items(), *texts.items())},
    )
    target.notes += setup.notes
    if len(tried) > 1:
        target.notes.append(f"{len(tried)} candidates were tried on the held-out images, since the first left no room")
    if after.images < _ENOUGH_IMAGES:
        target.notes.append(
            f"{after.images} held-out images give a rough estimate, and are too few for labels; give 128 images"
        )
    fix = "Raise --max-drop, give more images, or deploy at a higher precision."
    if after.estimated_drop <= goal:
        fix = f"The estimate is within the goal, and labels on {after.images} images are noisy: give more images."
    elif count == search.most:
        fix += f" The search leaves at least {LEAST_SHARE:.0%} of the multiply-adds in {precision.upper()}."
    findings = [] if met else [Finding(target=target.name, stage="engine", message=repair.summary, fix=fix)]
    stage = StageEvidence(name="engine", summary=repair.summary, agreement=target.agreement)
    return RepairOutcome(
        decide(Evidence(target=target, stages=[stage], findings=findings), Policy()), findings, repair, study
    )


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


def _verify(setup: RepairSetup, graph: Graph, plan: TargetPlan) -> tuple[Target, Verification]:
    """Run `graph` on the plan's backend, on the held-out images."""
    reference, samples = setup.reference, setup.images.held_out
    subject, tally = RuntimeSubject(reference, plan, graph), Tally(setup.judge.estimator)
    engine, target = subject.engine, subject.describe()
    finite = True
    for sample in track("Verifying on held-out images", samples):
        right = setup.reference.trace(sample)
        outputs = subject.network(sample, right)
        finite &= all_finite(outputs)
        tally.add(sample, right, tally.estimator.keep(sample, right), outputs.values())
    if not tally.agreement.weight:
        raise UnsupportedError(f"there are no {reference.pipeline.unit} on the held-out images; give more images")
    target.agreement, target.notes = tally.agreement, list(engine.notes)
    if tally.drop > reference.case.max_drop:
        feeds = [subject.adapter.inputs([reference.feeds(sample)]) for sample in samples[:2]]
        target.notes += engine.explain(feeds) or ()
    runtime = target.device + (", emulated" if engine.emulated else "")
    check = Verification(runtime=runtime, images=len(samples), loss=tally.agreement.loss, estimated_drop=tally.drop)
    if not finite:  # A NaN score is no detection, so it may cost nothing on these images.
        check.estimated_drop = 1.0
        target.notes.append("its outputs hold NaN or infinity, which counts as losing everything")
    networks = {"reference": None, "target": lambda feeds: subject.network.run([feeds])[0]}
    if len(samples) >= _ENOUGH_IMAGES and (scored := score(setup.reference, samples, networks)):
        check.metric, check.accuracy, check.reference_accuracy = scored[0], scored[1]["target"], scored[1]["reference"]
    return target, check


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


def _summary(after: Verification, goal: float, share: float, precision: Precision) -> str:
    figure = f"the estimated drop is {after.estimated_drop:.4f}"
    if after.accuracy is not None and after.reference_accuracy is not None:
        measured = after.reference_accuracy - after.accuracy
        figure = f"{after.metric} drops by {measured:.4f} (estimated: {after.estimated_drop:.4f})"
    verdict = f"Within the goal of {goal:g}" if after.drop <= goal else f"MISSED the goal of {goal:g}"
    return (
        f"{verdict}: {figure} on {after.images} held-out images, "
        f"with {share:.1%} of the multiply-adds in {precision.upper()}."
    )
