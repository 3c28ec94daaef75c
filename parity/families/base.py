"""What a model family provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from parity.core import cache
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.paths import resource
from parity.core.tensors import Sample, ShapeRange, Tensors, TensorSpec
from parity.graph.model import Graph
from parity.io import images, videos
from parity.io.samples import Samples, find_samples
from parity.stages.base import Pipeline, Stage
from parity.stages.preprocess import Preprocess

if TYPE_CHECKING:
    from torch import nn

Settings = dict[str, Any]
"""Keys and tables as a case file has them."""

_USUAL_STRIDE = 32


class Family(ABC):
    """The defaults suit a network that takes one image."""

    name: ClassVar[str]
    stages: ClassVar[tuple[str, ...]]
    """The names in its pipeline, `engine` included. Known without a model, so that pytest can list its items."""

    @abstractmethod
    def fits(self, case: Case, outputs: tuple[TensorSpec, ...]) -> bool:
        """Whether a network with these outputs, at `case.imgsz`, is of this family."""

    @abstractmethod
    def pipeline(self, case: Case, outputs: tuple[TensorSpec, ...]) -> Pipeline: ...

    def misfit(self, case: Case, outputs: tuple[TensorSpec, ...]) -> str | None:
        """What such outputs are, if they do not fit and the family knows them for a kind that it cannot check."""
        return None

    def size_advice(self, module: "nn.Module | None", size: tuple[int, int] | None) -> str:
        """The end of the message for a network that has failed on an input of this size."""
        stride = int(max(np.ravel(getattr(module, "stride", _USUAL_STRIDE)).tolist()))
        if size is None or stride < 2 or not any(side % stride for side in size):
            return ""
        height, width = (-(-side // stride) * stride for side in size)
        return f"; the model's strides, up to {stride}, must divide the input's sides: try --imgsz {height}x{width}"

    def case_file(self) -> Path:
        """Its default conventions."""
        return resource("cases") / f"{self.name}.toml"

    def input_stage(self, case: Case) -> Stage:
        if case.imgsz is None:
            raise InputError("the model does not tell its input size; give --imgsz")
        return Preprocess(case.preprocess, case.imgsz)

    def input_ranges(self, case: Case, samples: Iterable[Sample]) -> list[ShapeRange] | None:
        """The shapes that the samples give each of the network's inputs, if they can differ."""
        return None

    def tensors(self, case: Case, source: str | None) -> Samples | None:
        """Inputs that need no preprocessing, read from `source` or generated. `None` for images."""
        return None

    def find_samples(self, source: str) -> Samples:
        if videos.is_video(path := Path(source).expanduser()):
            return Samples(videos.frames(path), images.read_image)
        return find_samples(source, images.SUFFIXES, images.read_image)

    def sample_photos(self) -> Path | None:
        """Real images to run the user's weights on when none are given."""
        return None

    def demo_module(self, case: Case) -> "nn.Module":
        from parity.demo.networks import HEADS, load

        if self.name not in HEADS:
            raise InputError(f"{self.name} has no bundled weights; give --weights")
        return load(self.name, raw=case.decode.raw)

    def demo_scenes(self, split: str, count: int) -> Path:
        """A folder of generated, labelled scenes for the bundled weights; the pictures lie in `images`."""
        from parity.demo.scenes import write_scenes

        return cache.folder("scenes", scenes_key(split, count), lambda folder: write_scenes(folder, split, count))

    def fetch(self, path: Path) -> None:
        """Download well-known weights to `path`, which does not exist."""
        raise InputError(f"{path}: no such file")

    def load_checkpoint(self, path: Path, case: Case) -> "nn.Module":
        from parity.families.checkpoints import load_module

        return load_module(path, case.trust)

    def unwrap(self, module: "nn.Module") -> "nn.Module":
        """The network inside a wrapper that also loads images or trains."""
        return module

    def adapt(self, module: "nn.Module", case: Case) -> "nn.Module":
        """The module as it is deployed: returning only the tensors that an export would."""
        return module

    def module_settings(self, module: "nn.Module") -> Settings:
        """What the module tells of itself. It overrides the family's case file, and the user's settings override it."""
        config = getattr(module, "config", None)  # Hugging Face's.
        names = getattr(module, "names", None) or getattr(config, "id2label", None) or ()
        size = getattr(module, "imgsz", None) or getattr(config, "image_size", None)
        found = {"names": [str(name) for name in listed(names)], "imgsz": size}
        return {key: value for key, value in found.items() if value}

    def dump_settings(self, case: Case) -> Settings:
        """What the user's dumps tell of where the network ends, likewise."""
        return {}

    def output_settings(self, case: Case, outputs: Tensors) -> Settings:
        """What the network's outputs for one sample tell of how to decode them, likewise."""
        return {}

    def graph_settings(self, graph: Graph) -> Settings:
        """What an ONNX file tells of itself, likewise."""
        shape = graph.inputs[0].shape if graph.inputs else ()
        if len(shape) != 4:
            return {}
        channels_last = shape[3] == 3 and shape[1] != 3
        size = shape[1:3] if channels_last else shape[2:]
        settings: Settings = {"preprocess": {"layout": "nhwc"}} if channels_last else {}
        return settings | ({"imgsz": size} if all(size) else {})


def listed(names: Any) -> list[Any]:
    """Class names in the order of their numbers. A JSON file sorts 10 before 2."""
    if not isinstance(names, dict):
        return list(names)
    return (
        [names[key] for key in sorted(names, key=int)]
        if all(str(key).isdecimal() for key in names)
        else [*names.values()]
    )


def scenes_key(split: str, count: int) -> str:
    return cache.digest(split, count)


def override_forward(module: "nn.Module", forward: Callable[..., Any]) -> "nn.Module":
    """Change how `module` is called. A wrapper would change the names of its layers too."""
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return module
