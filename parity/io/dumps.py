"""The dump layout: `DIR/<image stem>/<stage>.npy`, or `DIR/<image stem>.npz` keyed by stage."""

import zipfile
from pathlib import Path

import numpy as np

from parity.core.paths import atomic
from parity.core.tensors import Array, Tensors, first, to_numpy


def write_stage(folder: Path, stem: str, stage: str, tensors: Tensors) -> Path:
    """Write `folder/stem/stage.npy`, or `stage.npz` for several tensors, and return the path."""
    path = folder / stem / f"{stage}.{'npy' if len(tensors) == 1 else 'npz'}"
    if len(tensors) == 1:
        write_npy(path, first(tensors))
        return path
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _plain(tensor), allow_pickle=False)
    return path


def write_npy(path: Path, tensor: Array) -> None:
    with atomic(path) as scratch:
        np.save(scratch, _plain(tensor), allow_pickle=False)


def _plain(tensor: Array) -> Array:
    array = to_numpy(tensor)
    return np.asarray(array, array.dtype.newbyteorder("<") if array.dtype.kind in "biuf" else np.float32, order="C")
