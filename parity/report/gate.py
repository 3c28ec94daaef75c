"""The gate's results for a terminal, and as JUnit."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich.console import Console

from parity.core.accuracy import Accuracy, Figure
from parity.core.results import Results, Target
from parity.report import drops
from parity.report.terminal import finding_line, plain, ruled_table

COLUMNS = "target", "figure", "reference", "value", "drop", "interval"

_STYLES = {"pass": "green", "fail": "bold red", "undecided": "bold yellow"}
_LISTED = 3


def cells(figure: Figure) -> list[str]:
    spread = drops.interval(*figure.interval) if figure.interval else ""
    return [figure.name, f"{figure.reference:.4f}", f"{figure.value:.4f}", drops.decimal(figure.drop), spread]


def worst_classes(accuracy: Accuracy) -> list[Figure]:
    """Those that fail, then the others by drop."""
    return sorted(accuracy.classes, key=lambda figure: figure.decision != "fail")


def remarks(accuracy: Accuracy) -> Iterator[str]:
    """What a reader wants next, after the figures."""
    if len(accuracy.waterfall) > 1:
        yield "drop by stage: " + ", ".join(f"{step.stage} {drops.decimal(step.drop)}" for step in accuracy.waterfall)
    if accuracy.decision != "pass":
        for title, figures in (("by size", accuracy.sizes), ("worst classes", worst_classes(accuracy)[:_LISTED])):
            if figures:
                yield f"{title}: " + ", ".join(f"{one.name} {one.reference:.3f} to {one.value:.3f}" for one in figures)
        if accuracy.changed:
            yield "changed most: " + ", ".join(f"{one.name} ({one.summary})" for one in accuracy.changed[:_LISTED])
    if accuracy.baseline:
        yield f"baseline: {accuracy.baseline.summary}"


def show_gate(console: Console, results: Results) -> None:
    gated = [(target, target.accuracy) for target in results.targets if target.accuracy]
    if not gated:
        return
    table = ruled_table(*COLUMNS)
    for column in table.columns:
        column.overflow = "fold"
    for target, accuracy in gated:
        for place, figure in enumerate(accuracy.figures):
            name = "" if place else target.name + ("*" if target.emulated else "")
            table.add_row(plain(name), *(plain(cell, _STYLES.get(figure.decision or "", "")) for cell in cells(figure)))
    console.print("", table, sep="\n")
    for target, accuracy in gated:
        for remark in remarks(accuracy):
            console.print(plain(f"{target.name}: {remark}"), soft_wrap=True)


def junit(results: Results) -> bytes:
    """A test case for each target. An undecided one is an error, so that no reader of the file takes it for a pass."""
    suite = Element("testsuite", name="parity gate", time=str(results.provenance.seconds))
    for target in results.targets:
        _add_case(suite, results, target)
    if results.verdict != "pass" and not any(target.status == results.verdict for target in results.targets):
        case = SubElement(suite, "testcase", classname="parity", name="gate")
        SubElement(case, "error" if results.verdict == "error" else "failure", message=_text(results.reason))
    paths = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in paths.items()}
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _add_case(suite: Element, results: Results, target: Target) -> None:
    case = SubElement(suite, "testcase", classname="parity", name=_text(f"accuracy[{target.name}]"))
    lead = drops.drop_text(target, drops.input_noun(results))
    values = {"latency_ms" if name == "ms" else name: cell for name, cell in drops.cells(target).items()}
    values["deployed"] = results.deployed
    for figure in target.accuracy.figures if target.accuracy else ():
        values |= {figure.name: f"{figure.value:.4f}", f"reference {figure.name}": f"{figure.reference:.4f}"}
    if values := {name: value for name, value in values.items() if value}:
        properties = SubElement(case, "properties")
        for name, value in values.items():
            SubElement(properties, "property", name=_text(name), value=_text(value))
    if tag := {"fail": "failure", "error": "error", "skip": "skipped"}.get(target.status):
        lines = [finding_line(one) for one in results.findings if one.target == target.name]
        lines += remarks(target.accuracy) if target.accuracy else ()
        summaries = [stage.summary for stage in target.stages if stage.status == target.status]
        why = target.reason or "".join(summaries[-1:])
        message = ". ".join(filter(None, [lead, why]))
        SubElement(case, tag, message=_text(message)).text = "\n".join(map(_text, lines))
    elif lead:
        SubElement(case, "system-out").text = _text(lead)


def _text(text: str) -> str:
    """XML cannot hold control characters, nor the surrogates of a file name that is not UTF-8."""
    return plain(text).plain.encode(errors="replace").decode()
