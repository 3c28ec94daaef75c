"""ncnn's model: a `.param` text that lists the layers, beside a `.bin` file of their weights in the same order."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from parity.core.case import Precision
from parity.core.errors import InputError, one_line
from parity.core.tensors import Array
from parity.io.native.files import candidates, only, weights_beside
from parity.io.text import read_text

FP16_TAG, INT8_TAG = 0x01306B47, 0x000D4B38
_TAGGED = {0: "<f4", 0x0002C056: "<f4", FP16_TAG: "<f2", INT8_TAG: "i1"}
_ARRAY_KEYS = -23300
"""Key `k` is written as `-23300 - k` where it holds an array, whose length then comes first."""
_QUANTISABLE = ("Convolution", "ConvolutionDepthWise", "InnerProduct")


def find(path: Path) -> list[Path]:
    return candidates(path, ".param", lambda head: bool(re.match(rb"(\xef\xbb\xbf)?\s*7767517\s", head)))


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: dict[int, Any]

    @property
    def quantised(self) -> bool:
        return self.kind in _QUANTISABLE and bool(self.params.get(8))


@dataclass(frozen=True)
class NcnnFile:
    param: Path
    weights: Path
    layers: list[Layer]

    @classmethod
    def read(cls, path: Path) -> "NcnnFile":
        param = only(path, find(path))
        try:
            return cls(param, weights_beside(param), _layers(read_text(param)))
        except ValueError as error:
            raise InputError(f"{param}: not a readable ncnn model ({one_line(error)})") from error

    @cached_property
    def content(self) -> bytes:
        """Of the weights' file."""
        return self.weights.read_bytes()

    @property
    def precision(self) -> Precision:
        if any(layer.quantised for layer in self.layers):
            return "int8"
        # Every block starts on a multiple of four. As a float the tag is 3e-38, which no weight is.
        return "fp16" if FP16_TAG in np.frombuffer(self.content, "<u4", len(self.content) // 4) else "fp32"

    @property
    def input_shape(self) -> tuple[int | None, ...]:
        """Of the first input, where the file states it."""
        params = next((layer.params for layer in self.layers if layer.kind == "Input"), {})
        sizes = (params.get(key) for key in (2, 1, 0))
        return 1, *(size if isinstance(size, int) and size > 0 else None for size in sizes)


def _layers(text: str) -> list[Layer]:
    """ncnn trusts the counts and names in a file, and crashes on wrong ones."""
    _, counts, *lines = filter(None, map(str.split, text.splitlines()))
    layer_count, blob_count = map(int, counts)
    if not 0 < len(lines) == layer_count:
        raise ValueError(f"it lists {len(lines)} layers, and says that it has {layer_count}")
    layers, made = [], set[str]()
    for kind, name, read, written, *rest in lines:
        first, last = int(read), int(read) + int(written)
        if not 0 <= first < last <= len(rest):
            raise ValueError(f"layer {name} does not have the blobs that it counts")
        if unmade := [blob for blob in rest[:first] if blob not in made]:
            raise ValueError(f"layer {name} reads {unmade[0]}, which no layer before it makes")
        layers.append(Layer(kind, name, rest[:first], rest[first:last], dict(map(_param, rest[last:]))))
        made.update(rest[first:last])
    if (count := sum(len(layer.outputs) for layer in layers)) > blob_count:
        raise ValueError(f"it has {count} blobs, and says that it has {blob_count}")
    return layers


def _param(text: str) -> tuple[int, Any]:
    name, value = text.split("=", 1)
    key = int(name)
    if value[:1] == '"' or (value[:1].isalpha() and value not in ("inf", "nan")):
        return key, value
    numbers = [int(item) if item.lstrip("-").isdecimal() else float(item) for item in value.rstrip(",").split(",")]
    if key > _ARRAY_KEYS:
        return key, numbers if "," in value else numbers[0]
    if numbers[0] != len(numbers) - 1:
        raise ValueError(f"the array {text[:40]} does not have the length that it states")
    return _ARRAY_KEYS - key, numbers[1:]


class WeightReader:
    """The blocks of a `.bin` file, one after another. Only the layers know their lengths."""

    def __init__(self, content: bytes) -> None:
        self._content, self.position = content, 0

    def plain(self, count: int, dtype: str = "<f4") -> Array:
        if count < 0:
            raise ValueError("a layer has a negative number of weights")
        values = np.frombuffer(self._content, dtype, count, self.position)
        self.position += -(-values.nbytes // 4) * 4
        return values

    def tagged(self, count: int) -> Array:
        """A block that starts with its type. Any unknown tag stands for indexes into a table of 256 floats."""
        if dtype := _TAGGED.get(int(self.plain(1, "<u4")[0])):
            return self.plain(count, dtype)
        return self.plain(256)[self.plain(count, "u1")]
