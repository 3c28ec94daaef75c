"""OpenVINO's IR: an XML graph beside a `.bin` file of constants."""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from parity.core.case import Precision
from parity.core.errors import InputError, one_line
from parity.io.native.files import candidates, only, weights_beside

_CODES = frozenset({"i8", "u8", "i4", "u4", "nf4"})


def find(path: Path) -> list[Path]:
    return candidates(path, ".xml", lambda head: bool(re.match(rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<net\b", head)))


@dataclass(frozen=True)
class IrFile:
    xml: Path
    weights: Path
    precision: Precision
    input_shape: tuple[int | None, ...]
    """Of the first input."""

    @classmethod
    def read(cls, path: Path) -> "IrFile":
        xml = only(path, find(path))
        weights = weights_beside(xml)
        try:
            layers = [(x.get("type"), x.find("data")) for x in ElementTree.parse(xml).iter("layer")]
            described = [(kind, data.attrib) for kind, data in layers if data is not None]
            constants = [data for kind, data in described if kind == "Const"]
            needed = max((int(data["offset"]) + int(data["size"]) for data in constants), default=0)
            shape = next((data.get("shape", "") for kind, data in described if kind == "Parameter"), "")
            sizes = tuple(int(size) if size.strip().isdecimal() else None for size in shape.split(","))
        except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
            raise InputError(f"{xml}: not a readable OpenVINO model ({one_line(error)})") from error
        if (size := weights.stat().st_size) < needed:
            raise InputError(f"{weights}: it is cut short: it has {size:,} bytes, and {xml.name} needs {needed:,}")
        kinds = {kind for kind, _ in layers}
        types = {data.get("element_type") for data in constants}
        tables = {data.get("element_type") for data in constants if "," in data.get("shape", "")}
        precision: Precision = "bf16" if "bf16" in types else "fp16" if "f16" in types else "fp32"
        if "FakeConvert" in kinds or types & {"f8e4m3", "f8e5m2"}:
            precision = "fp8"
        elif "FakeQuantize" in kinds or tables & _CODES:
            precision = "int8"
        return cls(xml, weights, precision, sizes)
