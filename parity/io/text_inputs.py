"""Lines of text as inputs, through a Hugging Face tokenizer."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from parity.core.errors import InputError
from parity.core.tensors import Tensors
from parity.io.samples import TensorSamples
from parity.io.signature import ModelInput, Signature, is_mask
from parity.io.text import read_text

_LONGEST = 512
_PADDING = 3
_NAME_LENGTH = 48


def lines_of(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    return {number: line.strip() for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}


def find_texts(path: Path, tokenizer: Any, signature: Signature, padded: bool) -> TensorSamples:
    """An input for each line; a tab parts a pair of texts. With `padded`, each ends in padding that its mask hides."""
    if not (lines := lines_of(path)):
        raise InputError(f"{path}: holds no text")
    width = len(str(max(lines)))
    # A name gives the line and its first words, since reports show the inputs that changed most by name.
    names = {re.sub(r"[\W_]+", "_", f"{n:0{width}} {text}")[:_NAME_LENGTH].rstrip("_"): n for n, text in lines.items()}
    usual = tuple(ModelInput(name, "int64", (None, None)) for name in tokenizer.model_input_names)
    signature = signature or usual
    fixed = next((spec.shape[1] for spec in signature if len(spec.shape) == 2), None)
    longest = fixed or min(tokenizer.model_max_length, _LONGEST)
    padded = padded and any(is_mask(spec.name) for spec in signature)

    def load(name: str) -> Tensors:
        pair = lines[names[name]].split("\t", 1)
        encoded = tokenizer(*pair, truncation=True, max_length=longest, return_token_type_ids=True)
        length = len(encoded["input_ids"])
        size = fixed or min(length + _PADDING * padded, longest)
        rows = {
            "type|segment": [*encoded["token_type_ids"], *[0] * (size - length)],
            "mask": [1] * length + [0] * (size - length),
            "position": list(range(size)),
            "ids|token|input": [*encoded["input_ids"], *[tokenizer.pad_token_id or 0] * (size - length)],
        }
        return {spec.name: _input(spec, rows, path) for spec in signature}

    return TensorSamples(dict.fromkeys(names, path), load)


def _input(spec: ModelInput, rows: dict[str, list[int]], path: Path) -> Any:
    if spec.name.startswith("past"):  # A decoder's cache starts empty.
        return np.zeros([size or int(axis == 0) for axis, size in enumerate(spec.shape)], spec.dtype)
    row = next((row for pattern, row in rows.items() if re.search(pattern, spec.name.lower())), None)
    if row is None or len(spec.shape) != 2 or (np.dtype(spec.dtype).kind == "f" and not is_mask(spec.name)):
        raise InputError(f"{path}: a tokenizer cannot make the model's input {spec.name}; give tensors as --inputs")
    if spec.table and max(row) >= spec.table:
        raise InputError(f"{path}: the token {max(row)} is past the end of the model's table; check --tokenizer")
    return np.array([row] * spec.sizes[0], spec.dtype)
