"""PyTorch's weights-only loader, with a list of further objects that a checkpoint may name."""

import pickletools
from pathlib import Path
from typing import Any

import torch
from torch import _weights_only_unpickler as unpickler
from torch import serialization

# PyTorch 2.5 can neither list a file's globals nor let one object stand in for another.
_OLD = not hasattr(serialization, "get_unsafe_globals_in_checkpoint")
_PLAIN = {"builtins.set": set, "builtins.complex": complex}


def further_globals(path: Path) -> list[str]:
    """The dotted names in a checkpoint, beyond those of tensors and plain containers."""
    if not _OLD:
        return serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:
        # Its loader is not restricted for the older formats or for TorchScript.
        archive = torch._C.PyTorchFileReader(file) if serialization._is_zipfile(file) else None
        if archive is None or serialization._is_torchscript_zip(archive):
            raise ValueError("torch.save did not write it")
        steps = pickletools.genops(archive.get_record("data.pkl"))
    names = {str(name).replace("__builtin__ ", "builtins ") for step, name, _ in steps if step.name == "GLOBAL"}
    return sorted({name.replace(" ", ".") for name in names} - {*unpickler._get_allowed_globals(), *_PLAIN})


def load_restricted(path: Path, known: dict[str, Any]) -> Any:
    """`known` has the object to use for each of the file's `further_globals`."""
    if _OLD:
        from unittest.mock import patch

        allowing: Any = patch.object(unpickler, "_get_user_allowed_globals", lambda: _PLAIN | known)
    else:
        allowing = serialization.safe_globals([(found, name) for name, found in known.items()])
    with allowing:
        return torch.load(path, map_location="cpu", weights_only=True)
