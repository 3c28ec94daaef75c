"""A model of each family, in a folder with a cache of its own: the bundled ones, and MiniLM for `custom`."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import Cost, measure

FAMILIES = ("yolov8", "yolov8-seg", "yolov5", "yolov3", "unet", "classifier", "custom")
ENCODER = """
from transformers import AutoModel
def load():
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
"""


def chosen_families(description: str) -> list[str]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    return parser.parse_args().families


class Bench:
    def __init__(self, family: str) -> None:
        self.folder, self.options = Path(tempfile.mkdtemp()), {"model": family}
        if family == "custom":
            self.options |= {"weights": "encoder.py:load", "images": "texts"}
            (self.folder / "encoder.py").write_text(ENCODER)
            (self.folder / "texts").mkdir()
            for index, tokens in enumerate(np.random.default_rng(0).integers(1000, 20000, (80, 1, 32))):
                np.savez(self.folder / f"texts/{index:02d}.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
        self.flags = [word for key, value in self.options.items() for word in (f"--{key}", value)]

    def time(self, *command: object, cold: bool = False, expect: tuple[int, ...] = (0,)) -> Cost:
        if cold:
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
        return measure(*command, expect=expect, cwd=self.folder, PARITY_CACHE=self.folder / "cache")

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder)
