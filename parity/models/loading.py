"""Loading a PyTorch reference from a file, from the user's code or from a live module."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.core.case import Case
from parity.core.errors import InputError, one_line
from parity.families.base import Family
from parity.io.code import load_object, names_code

if TYPE_CHECKING:
    from torch import nn


def load_module(case: Case, family: Family, live: Any = None) -> "nn.Module":
    """A copy, since the caller's module must keep its mode and device, and a function may return it again."""
    from torch import nn

    if live is None and not names_code(str(case.weights)):
        path = Path(str(case.weights)).expanduser()
        if path.suffix.lower() != ".pt2":
            return family.load_checkpoint(path, case)
        from parity.families.exported import load_program

        return load_program(path, case.trust)
    found = live if live is not None else load_object(str(case.weights))
    try:
        module = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # The user's code.
        raise InputError(f"{case.weights} raised {one_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{case.weights} returned a {type(module).__name__}, not a torch.nn.Module")
    return copy.deepcopy(family.unwrap(module))
