"""Inputs that are stored as tensors: NumPy files, Polygraphy's saved inputs and loader scripts, ONNX's test data."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from parity.core.errors import InputError, one_line
from parity.core.tensors import Array, Tensors, to_numpy
from parity.io.code import load_object, names_code
from parity.io.formats import read_tensors
from parity.io.generated import MOST_INPUTS
from parity.io.samples import TensorSamples, find_samples
from parity.io.signature import Signature

SUFFIXES = frozenset({".npz", ".npy"})
LABEL_KEYS = ("labels", "label")
"""Arrays that may be stacked beside the inputs, and are not fed."""


def names_tensors(source: str) -> bool:
    """Whether `source` has the form of any of these, without reading it."""
    path = Path(source).expanduser()
    if names_code(source) or path.suffix.lower() in (*SUFFIXES, ".json", ".py") or _test_data_sets(path):
        return True
    try:
        return bool(find_samples(source, SUFFIXES, np.load))
    except InputError:
        return False


def find_tensors(source: str, signature: Signature, limit: int | None = None) -> TensorSamples:
    """`limit` stops a loader script, which may never end."""
    path = Path(source).expanduser()
    if names_code(source) or path.suffix.lower() == ".py":
        return _held(path, _from_script(source if names_code(source) else f"{path}:load_data", limit), signature)
    if path.suffix.lower() == ".json":
        return _held(path, _from_polygraphy(path), signature)
    if folders := _test_data_sets(path):
        return TensorSamples(folders, lambda name: _fitted(folders[name], _from_test_data(folders[name]), signature))
    files = find_samples(source, SUFFIXES, np.load).paths
    if len(files) == 1:
        (file,) = files.values()
        if rows := _unstacked(_named(file, read_arrays(file), signature), signature):
            return _held(file, rows, signature)
    return TensorSamples(files, lambda name: _fitted(files[name], read_arrays(files[name]), signature))


def read_arrays(path: Path) -> Tensors:
    """A lone array is mapped, so that a large stack is read a row at a time."""
    try:
        stored = np.load(path, "r" if path.suffix.lower() == ".npy" else None, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"input": stored}
        with stored:
            arrays = dict(stored)
        if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("it holds no arrays, or something else too")
        return arrays
    except Exception as error:  # A damaged file can raise anything.
        raise InputError(f"{path}: not a readable NumPy file ({one_line(error)[:120]})") from error


def _held(path: Path, rows: Sequence[Mapping[str, Any]], signature: Signature) -> TensorSamples:
    if not rows:
        raise InputError(f"{path}: holds no inputs")
    stem = re.sub(r"\W+", "_", path.stem)
    names = {f"{stem}_{index:0{len(str(len(rows) - 1))}}": row for index, row in enumerate(rows)}
    return TensorSamples(dict.fromkeys(names, path), lambda name: _fitted(path, names[name], signature))


def _named(path: Path, arrays: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    """Under the model's names and in its order. Arrays with other names go in by position."""
    names = [spec.name for spec in signature]
    if names and arrays.keys() >= set(names):
        return {name: arrays[name] for name in names}
    arrays = {name: array for name, array in arrays.items() if name not in LABEL_KEYS}
    if names and (len(arrays) != len(names) or not arrays.keys().isdisjoint(names)):
        raise InputError(f"{path} holds {', '.join(arrays)}, but the model takes {', '.join(names)}")
    return dict(zip(names, arrays.values(), strict=True)) if names else arrays


def _fitted(path: Path, arrays: Mapping[str, Any], signature: Signature) -> Tensors:
    """In the model's types, or with floats as float32. A missing batch axis is added."""
    arrays = _named(path, arrays, signature)
    if not arrays or not all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in arrays.values()):
        raise InputError(f"{path}: each input must be an array of numbers")
    if not any(array.size for array in arrays.values()):
        raise InputError(f"{path}: its arrays are empty")
    fitted = {}
    for (name, array), spec in zip(arrays.items(), signature or [None] * len(arrays), strict=True):
        dtype = spec.dtype if spec else "float32" if array.dtype.kind == "f" else array.dtype.name
        fitted[name] = np.array(array[None] if spec and array.ndim + 1 == len(spec.shape) else array, dtype, order="C")
        if np.dtype(dtype).kind != "f" and not np.array_equal(fitted[name].ravel(), array.ravel()):
            raise InputError(f"{path}: {name} has values that do not fit the model's type for it, {dtype}")
    return fitted


def _unstacked(arrays: Tensors, signature: Signature) -> list[Tensors]:
    """A file's inputs one by one, if its first axis stacks several."""
    counts = {len(array) if getattr(array, "ndim", 0) else 0 for array in arrays.values()}
    if len(counts) != 1 or not (count := counts.pop()):
        return []
    extra = {array.ndim - len(spec.shape) for array, spec in zip(arrays.values(), signature, strict=False)}
    if extra == {1}:
        return [{name: array[index] for name, array in arrays.items()} for index in range(count)]
    batch = (signature[0].sizes or (1,))[0] if signature else 1
    if extra - {0} or count <= batch or count % batch or min(array.ndim for array in arrays.values()) < 2:
        return []
    return [{name: array[at : at + batch] for name, array in arrays.items()} for at in range(0, count, batch)]


def _from_script(code: str, limit: int | None) -> list[Tensors]:
    loader = load_object(code)
    try:
        feeds = list(islice(loader() if callable(loader) else loader, limit or MOST_INPUTS + 1))
        rows = [{name: _array(value) for name, value in one.items()} for one in feeds]
    except Exception as error:  # The user's code.
        raise InputError(f"{code} must yield a dict of arrays for each input ({one_line(error)})") from error
    if not limit and len(rows) > MOST_INPUTS:
        raise InputError(f"{code} yields more than {MOST_INPUTS:,} inputs; give --limit")
    return rows


def _array(value: Any) -> Array:
    return to_numpy(value) if hasattr(value, "is_cuda") else np.asarray(value)


def _from_polygraphy(path: Path) -> list[Tensors]:
    tensors, runs = read_tensors(path), dict[str, Tensors]()
    if not all(re.match(r"\d+/", name) for name in tensors):
        return [tensors]
    for key, array in tensors.items():
        run, _, name = key.partition("/")
        runs.setdefault(run, {})[name] = array
    return list(runs.values())


def _test_data_sets(path: Path) -> dict[str, Path]:
    folders = [path] if (path / "input_0.pb").is_file() else list(path.glob("test_data_set_*")) if path.is_dir() else []
    return {folder.absolute().name: folder for folder in sorted(folders, key=_numbered) if folder.is_dir()}


def _from_test_data(folder: Path) -> Tensors:
    import onnx
    from google.protobuf.message import DecodeError

    arrays = {}
    for file in sorted(folder.glob("input_*.pb"), key=_numbered):
        try:
            tensor = onnx.load_tensor(file)
            arrays[tensor.name or file.stem] = onnx.numpy_helper.to_array(tensor)
        except (OSError, DecodeError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{file}: not a readable ONNX tensor ({one_line(error)})") from error
    return arrays


def _numbered(path: Path) -> tuple[int, str]:
    return len(path.name), path.name
