"""What a repair and a study both start from: the images, the float model and its calibration."""

from functools import cached_property

from parity.commands.repair.images import split
from parity.commands.repair.run import RepairOutcome
from parity.core.case import QUANTISED, Precision
from parity.core.devices import best_device
from parity.core.errors import InputError
from parity.core.progress import track
from parity.core.repair import Study
from parity.core.results import Target
from parity.diagnose.judge import Judge
from parity.diagnose.repair.restore import float_versions
from parity.diagnose.study import Calibration, study
from parity.execute.plan import TargetPlan
from parity.graph.model import Graph
from parity.graph.quantise import prepare
from parity.io.out import OutFolder
from parity.models.inputs import calibration_samples
from parity.models.reference import Feeds, Reference
from parity.models.source import ModelSource
from parity.verdict.decide import decide
from parity.verdict.evidence import Evidence, StageEvidence
from parity.verdict.policy import Policy

_SAME_MODEL = 0.002
"""Two float graphs are one model if the estimated drop between them is below this."""


class RepairSetup:
    def __init__(self, reference: Reference, precision: Precision) -> None:
        self.reference, self.precision = reference, precision
        self.images = split(reference.samples, calibration_samples(reference.case, reference.family))
        examples = [(sample, reference.trace(sample)) for sample in track("reference", self.images.search)]
        self.judge = Judge(reference, examples, best_device())
        if not any(reference.pipeline.agreement(trace, trace).weight for _, trace in examples):
            raise InputError(f"the reference gives no {reference.pipeline.unit} on these images; give others")
        self.notes: list[str] = []

    @cached_property
    def graph(self) -> Graph:
        """The user's own graph in float if that is the reference's model, and else the reference's graph."""
        graph = self._own_graph() or self.reference.graph
        if graph is self.reference.graph and (drop := self.judge(graph, "Checking the export").drop) > _SAME_MODEL:
            raise InputError(f"the float export already loses about {drop:.3f}; `parity run` says why")
        return prepare(graph, self.precision) if self.precision in QUANTISED else graph

    def _own_graph(self) -> Graph | None:
        deployed = ModelSource(self.reference).deployed
        if deployed is None:
            return None
        why = "takes or gives its tensors in another form than the reference"
        for graph in float_versions(deployed, self.reference.graph):
            if not self.laid_out_alike(graph):
                break
            if self.judge(graph, "Checking the float model").drop <= _SAME_MODEL:
                if [s.dtype for s in (*graph.inputs, *graph.outputs)] != [
                    s.dtype for s in (*deployed.inputs, *deployed.outputs)
                ]:
                    self.notes.append("its inputs and outputs are float32, unlike your file's")
                return graph
            why = "differs from the reference even with its rounding undone"
        self.notes.append(f"your file {why}, so the reference's graph was used, with its names and layout")
        return None

    def laid_out_alike(self, graph: Graph) -> bool:
        arrays, specs = list(self.reference.example.values()), self.reference.output_specs
        return (
            (len(graph.inputs), len(graph.outputs)) == (len(arrays), len(specs))
            and all(s.dtype == a.dtype.name and s.accepts(a.shape) for s, a in zip(graph.inputs, arrays, strict=True))
            and all(not own.shape or own.accepts(spec.sizes) for own, spec in zip(graph.outputs, specs, strict=True))
        )

    @property
    def feeds(self) -> Feeds:
        return Feeds(self.images.calibration, self.reference.input_stage, lambda feeds: self.graph.named(feeds))

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration.of(self.graph, self.feeds)

    def study(self, examples: int | None = None) -> Study:
        """Judged on this many of the search inputs, or on all."""
        judge = Judge(self.reference, self.judge.examples[:examples], self.judge.device)
        return study(self.graph, self.calibration, judge, self.precision)


def check_study(reference: Reference, plan: TargetPlan, out: OutFolder) -> RepairOutcome:
    """A study judges no deployment, so it passes whenever it could be made."""
    if plan.precision not in QUANTISED:
        raise InputError(f"{plan.precision} needs no calibration; give --precision int8 or fp8")
    setup = RepairSetup(reference, plan.precision)
    found = setup.study()
    target = Target(name="study", status="error", precision=plan.precision, emulated=True, notes=setup.notes)
    evidence = Evidence(target=target, stages=[StageEvidence(name="engine", summary=found.advice)])
    return RepairOutcome(decide(evidence, Policy()), [], study=found)
