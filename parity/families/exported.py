"""Loading a `.pt2` file without running code that it carries.

PyTorch's own loader unpickles, evaluates size expressions, executes guards and loads compiled libraries. It is given
a new archive that holds only plain tensors and a graph of PyTorch's own operators.
"""

import ast
import inspect
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from parity.core.errors import InputError, one_line
from parity.io.quiet import no_warnings

_GRAPH, _SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_INERT = re.compile(r"archive_(format|version)|byteorder|\.data/\w+|data/(weights/weight|constants/tensor)_\d+")
_INDEXES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|torchvision)\.(?!save\.|from_file\.)\w+\.\w+|torch\.sym_\w+|math\.[a-z]\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|_operator\.(add|sub|mul|neg|pos|pow|mod|floordiv|truediv|eq|ne|lt|le|gt|ge|and_|or_|not_|getitem)"
)
_NAME = re.compile(r"(?!(.*\.)?__\w+__(\.|$))[\w.*+ -]*", re.ASCII)
_SIZE_FUNCTIONS = frozenset(
    "Symbol Integer Float Rational Add Mul Pow Mod Max Min And Or Not Equality Unequality LessThan GreaterThan "  # noqa: SIM905
    "StrictLessThan StrictGreaterThan FloorDiv CeilDiv PythonMod IntTrueDiv FloatTrueDiv ToFloat TruncToInt "
    "FloorToInt CeilToInt RoundToInt PowByNatural true false".split()
)


class _ForeignCodeError(Exception):
    """Something in the archive could run code."""


class ExportedModule(nn.Module):
    """A program whose `forward` takes its tensor inputs, by position or name. It has no training mode to leave."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program = program.module()
        given = [node for node in self.program.graph.nodes if node.op == "placeholder"]
        self.arguments = {node.name: node.meta.get("val") for node in given}
        self.tensors = [name for name, value in self.arguments.items() if isinstance(value, Tensor)]
        shape = self.arguments[self.tensors[0]].shape
        if len(shape) == 4 and shape[1] == 3 and all(isinstance(side, int) for side in shape[2:]):
            self.imgsz = list(shape[2:])
        self.arguments |= dict.fromkeys(self.tensors)

    def signature(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in self.tensors])

    def forward(self, *tensors: Tensor, **named: Tensor) -> Any:
        return self.program(*(self.arguments | self.signature().bind(*tensors, **named).arguments).values())

    def train(self, mode: bool = True) -> "ExportedModule":
        self.training = False
        return self


def load_program(path: Path, trust: bool) -> ExportedModule:
    try:
        with no_warnings():
            return ExportedModule(torch.export.load(_repacked(path, trust)))
    except _ForeignCodeError as error:
        raise InputError(f"{path} could run code ({str(error)[:100]}); if you trust the file, add --trust") from None
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(
            f"{path}: not a .pt2 program that PyTorch 2.9 or later saved ({one_line(error)[:200]})"
        ) from error


def _repacked(path: Path, trust: bool) -> io.BytesIO:
    packed = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(packed, "w") as archive:
        members = {name.partition("/")[2]: name for name in source.namelist()}
        program = json.loads(source.read(members[_GRAPH]), object_hook=_on_the_cpu)
        rewritten = {name: json.loads(source.read(members[name]), object_hook=_on_the_cpu) for name in _INDEXES}
        _drop_calling_convention(program)
        if not trust:
            _require_plain(program)
            for entry in (entry for index in rewritten.values() for entry in index["config"].values()):
                if entry["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", entry["path_name"]):
                    raise _ForeignCodeError("it holds a pickled object")
        _flatten_calls(program["graph_module"])
        for name, content in (rewritten | {_GRAPH: program}).items():
            archive.writestr(f"model/{name}", json.dumps(content))
        archive.writestr(f"model/{_SAMPLES}", b"")
        for name, member in members.items():
            if _INERT.fullmatch(name) or (trust and name.startswith("data/constants/") and name not in rewritten):
                archive.writestr(f"model/{name}", source.read(member))
    packed.seek(0)
    return packed


def _on_the_cpu(entry: dict[str, Any]) -> dict[str, Any]:
    """A program names the device that it was traced on, in its tensors and its operators."""
    return {"type": "cpu", "index": None} if entry.get("type") == "cuda" and "index" in entry else entry


def _drop_calling_convention(program: dict[str, Any]) -> None:
    """Guards are source code, and the containers of inputs and outputs name classes to import."""
    program["guards_code"] = []
    program["graph_module"].update(module_call_graph=[], treespec_namedtuple_fields={})


def _flatten_calls(module: dict[str, Any]) -> None:
    """Declare a plain tuple of inputs and one of outputs."""
    inputs = [spec for spec in module["signature"]["input_specs"] if spec.keys() & {"user_input", "constant_input"}]
    outputs = [spec for spec in module["signature"]["output_specs"] if "user_output" in spec]
    trees: dict[str, Any] = {"in_spec": ((0,) * len(inputs), {}), "out_spec": (0,) * len(outputs)}
    specs = {key: pytree.treespec_dumps(pytree.tree_structure(tree)) for key, tree in trees.items()}
    module["module_call_graph"] = [{"fqn": "", "signature": {"inputs": [], "outputs": [], **specs}}]


def _require_plain(value: Any, key: str = "") -> None:
    """Names end up in generated source, so they must be only names. Debugging metadata is emptied."""
    if key == "metadata":
        value.clear()
    elif isinstance(value, dict):
        for name, entry in value.items():
            _require_plain(name)
            _require_plain(entry, name)
    elif isinstance(value, list):
        for entry in value:
            _require_plain(entry, key)
    elif isinstance(value, str) and key not in ("as_string", "as_strings"):  # Those are written with `repr`.
        pattern = _OPERATOR if key in ("target", "as_operator") else _NAME
        if not (_is_arithmetic(value) if key == "expr_str" else pattern.fullmatch(value)):
            raise _ForeignCodeError(f"it names {value!r}")


def _is_arithmetic(expression: str) -> bool:
    for node in ast.walk(ast.parse(expression, mode="eval")):
        if isinstance(node, ast.Name):
            plain = node.id in _SIZE_FUNCTIONS
        elif isinstance(node, ast.Constant):  # SymPy parses text that it is given.
            plain = bool(re.fullmatch(r"[a-z]{1,2}\d+|[-+\d.e]+|True|False", str(node.value)))
        else:
            plain = isinstance(node, ast.Expression | ast.Call | ast.keyword | ast.UnaryOp | ast.USub | ast.Load)
        if not plain:
            return False
    return True
