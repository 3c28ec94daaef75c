"""Whether Parity's own export is the reference, which the layer table takes for granted."""

from parity.compare.stats import CpuMeter
from parity.core.results import Finding
from parity.models.reference import Reference
from parity.verdict.outputs import judge_parts


def export_problem(reference: Reference) -> str:
    """How the exported graph differs from the PyTorch model, on the first input."""

    def check() -> str:
        wanted, meter = reference.example_outputs, CpuMeter()
        exported = reference.float_session.run(reference.graph_feeds(reference.example))
        for (name, expected), got in zip(wanted.items(), exported.values(), strict=True):
            if expected.shape != got.shape:
                return f"{name} is {list(got.shape)}, not {list(expected.shape)}"
        reference.pipeline.measure(meter, wanted, exported, "")
        return judge_parts(meter.totals(), [], "fp32").problem

    return (
        "" if reference.weights.graph else reference.remember("export-check", str, check, *reference.example.values())
    )


def export_finding(reference: Reference, target: str, problem: str) -> Finding:
    module = next(iter(reference.module_pairs.unpaired), None)
    where = f"; the first module whose output it lacks is {module}" if module else ""
    return Finding(
        target=target,
        stage="engine",
        module=module,
        message=f"the exported graph already differs from PyTorch ({problem}){where}",
        fix="Look there for randomness, state or Python control flow, or try the other exporter or another opset.",
    )
