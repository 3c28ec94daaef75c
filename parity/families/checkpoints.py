"""Loading PyTorch checkpoints without running foreign code."""

import importlib
import pkgutil
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parity.core.errors import InputError, one_line
from parity.families.archives import pickled
from parity.families.restricted import further_globals, load_restricted
from parity.io.quiet import no_warnings

Resolver = Callable[[str], Any]
"""From a pickled global's dotted name to the harmless object to use for it, or `None`."""

_LAYER_PACKAGES = ("torch.nn.", "torchvision.models.", "torchvision.ops.", "torchvision.transforms.", "timm.")
_BOOKKEEPING = re.compile(
    r"numpy\.(_?core\.multiarray\.(_reconstruct|scalar)|ndarray|dtype)|pathlib\.(_local\.)?\w*Path"
)
_TRANSFORMS = re.compile(r"torchvision\.transforms\.(transforms\.(Compose|ToTensor)|functional\.InterpolationMode)")


class _Ignored:
    """Stands in for the scores and paths that a training run saves beside its model."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _forward_of(layer: object, attribute: str) -> Any:
    """Stands in for `getattr`, which is how a layer that keeps another's `forward` is pickled."""
    if attribute != "forward" or not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise ValueError(f"it reads the attribute {attribute!r}; if you trust the file, add --trust")
    return layer.forward


def _plain_type(name: str) -> type:
    """Stands in for the function through which dill names a built-in type."""
    return {"set": set}[name]


def _harmless(name: str) -> Any:
    if name == "builtins.getattr":
        return _forward_of
    if name == "dill._dill._load_type":
        return _plain_type
    if _BOOKKEEPING.fullmatch(name):
        return _Ignored
    return pkgutil.resolve_name(name) if _TRANSFORMS.fullmatch(name) else layer_class(name)


def layer_class(name: str, packages: tuple[str, ...] = _LAYER_PACKAGES) -> Any:
    """The class `name`, if it is a network layer from one of these packages."""
    if not name.startswith(packages):
        return None
    where, _, attribute = name.rpartition(".")
    found = getattr(importlib.import_module(where), attribute, None)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def load_module(path: Path, trust: bool, resolve: Resolver = layer_class) -> nn.Module:
    """The model in a checkpoint. Unless `trust` is set, it may name only PyTorch's layers and what `resolve` knows."""
    try:
        with no_warnings():
            content = _unpickle(path, trust, resolve)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if b"dill._dill" in pickled(path):
            raise _saved_with_dill(path, trust) from error
        raise InputError(f"{path}: not a readable PyTorch checkpoint ({one_line(error)[:200]})") from error
    if isinstance(content, dict):
        content = next((content[key] for key in ("ema", "model") if isinstance(content.get(key), nn.Module)), None)
    if not isinstance(content, nn.Module):
        raise InputError(
            f"{path} holds weights but no model; give --weights module:function, which builds and loads it"
        )
    return content


def _saved_with_dill(path: Path, trust: bool) -> InputError:
    advice = "" if find_spec("dill") else "install dill, "
    advice += "" if trust else "add --trust if you trust the file, "
    return InputError(f"{path} was saved with dill, which can store code; {advice}or save it again without dill")


def _unpickle(path: Path, trust: bool, resolve: Resolver) -> Any:
    names = further_globals(path)
    known = {name: resolve(name) or _harmless(name) for name in names}
    if trust and (None in known.values() or _forward_of in known.values()):
        return torch.load(path, map_location="cpu", weights_only=False)
    if any(name.startswith("dill.") and found is None for name, found in known.items()):
        raise _saved_with_dill(path, trust)
    if foreign := sorted(name for name, found in known.items() if found is None):
        raise InputError(f"{path} would run code from {', '.join(foreign[:3])}; if you trust the file, add --trust")
    return load_restricted(path, known)
