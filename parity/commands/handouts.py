"""Files for the user to feed through their own program: the reference's stage inputs, and probe images."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from parity.core.errors import InputError
from parity.core.progress import track
from parity.core.tensors import Array
from parity.io.dumps import stage_file, write_raw, write_stage
from parity.io.out import OutFolder
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.stages.preprocess import Preprocess

_EXIF_ORIENTATION, _TURN_CLOCKWISE = 0x0112, 6
_PATCHES = ((0, 0, 255), (0, 255, 0), (255, 0, 0), (0, 0, 0), (255, 255, 255), (30, 140, 230))


def write_inputs(reference: Reference) -> tuple[Path, str]:
    """Write `inputs/<image>/`. Returns that folder, and the argument that feeds the first image to trtexec."""
    out, before = OutFolder(reference.job.out), reference.pipeline.before.name
    out.clear("inputs/")
    graph = ModelSource(reference).deployed or reference.weights.graph
    names, loads = [spec.name for spec in graph.inputs] if graph else list(reference.export_feeds), []
    for sample in track("writing inputs", reference.samples):
        for stage, tensors in reference.trace(sample).items():
            path = out.claim(f"inputs/{sample.name}/{stage_file(stage, tensors)}")
            write_stage(path.parent.parent, sample.name, stage, tensors)
            for name, tensor in tensors.items() if stage in (before, "engine") else ():
                file = stage if len(tensors) == 1 else f"{stage}.{name.replace('/', '_')}"
                write_raw(path := out.claim(f"inputs/{sample.name}/{file}.bin"), tensor)
                loads += [path] if stage == before else []
    pairs = ",".join(f"{_quoted(name)}:{path}" for name, path in zip(names, loads, strict=False))
    return out.root / "inputs", shlex.quote(f"--loadInputs={pairs}")


def _quoted(name: str) -> str:
    """trtexec splits at a colon, unless the name is in single quotes."""
    return f"'{name}'" if ":" in name else name


def write_probes(reference: Reference) -> list[Path]:
    """Write `probes/`. Each is one of the case's images, so that there is something to detect, in a telling frame."""
    if not isinstance(stage := reference.input_stage, Preprocess):
        raise InputError(f"probes are images, which a {reference.family.name} model does not take")
    out, written = OutFolder(reference.job.out), []
    for index, (name, size) in enumerate(_sizes(*stage.size)):
        picture = _framed(reference.samples[index % len(reference.samples)].image, size, index)
        image, exif = Image.fromarray(picture[..., ::-1]), Image.Exif()
        written.append(out.claim(f"probes/{name}"))
        if name.endswith(".jpg"):
            exif[_EXIF_ORIENTATION] = _TURN_CLOCKWISE
            image.transpose(Image.Transpose.ROTATE_90).save(written[-1], quality=98, subsampling=0, exif=exif)
        else:
            image.save(written[-1])
    return written


def _sizes(height: int, width: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """An odd pad tells the ways of halving it apart, and a side of x.7 pixels tells rounding from truncation."""

    def short(side: int, share: float) -> float:
        return side - (int(side * share) | 1) - 0.3

    yield "landscape.png", (round(short(height, 0.3) * 2.3), round(width * 2.3))
    yield "portrait.png", (round(height * 1.7), round(short(width, 0.36) * 1.7))
    yield "small.png", (int(height * 0.43) | 1, int(width * 0.61) | 1)
    yield "unscaled.png", (round(short(height, 0.2)), width)
    yield "exact.png", (height, width)
    yield "exif.jpg", (round(height * 1.25), int(width * 0.9))


def _framed(image: Array, size: tuple[int, int], seed: int) -> Array:
    """Fine texture at the edges shows the resampler; unlike patches of pure colour show channels, range and turns."""
    border = max(min(size) // 12, 1)
    picture = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
    inner = picture[border:-border, border:-border]
    inner[:] = cv2.resize(image, inner.shape[1::-1], interpolation=cv2.INTER_AREA)
    for place, colour in enumerate(_PATCHES, 1):
        picture[:border, place * border : (place + 1) * border] = colour
    return picture
