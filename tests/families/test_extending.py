"""Another package adds a family and a backend through entry points."""

import re
from pathlib import Path

import pytest
import torch
from msgspec import toml
from torch import nn

from parity import api
from parity.core.errors import InputError
from parity.models.job import Job

DOCS = Path(__file__).parents[2] / "docs"
PLUGIN = DOCS / "examples" / "plugin"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The example's entry points, recorded as an installer records them."""
    groups = toml.decode((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    record = tmp_path / "site" / "parity_extras-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: parity-extras\nVersion: 1.0\n")
    lines = [line for group, entries in groups.items() for line in (f"[{group}]", *map(" = ".join, entries.items()))]
    (record / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.syspath_prepend(PLUGIN)
    return record


class TinyYoloX(nn.Module):
    imgsz = (64, 96)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.levels = nn.ModuleList(nn.Conv2d(3, 7, stride, stride) for stride in (8, 16, 32))

    def forward(self, images):
        rows = torch.cat([level(images / 128).flatten(2) for level in self.levels], 2).transpose(1, 2)
        return torch.cat([rows[..., :4], rows[..., 4:].sigmoid()], 2)


@pytest.fixture
def options(tmp_path):
    images = Job.of().family.demo_scenes("val", 4) / "images"
    return {"weights": TinyYoloX(), "images": images, "limit": 1, "out": tmp_path / "out"}


def test_the_family_runs_on_the_backend(installed, options):
    results = api.run("yolox", backend="evaluator", **options)
    assert results.verdict == "pass", (results.reason, results.findings)
    (target,) = results.targets
    assert target.name == "evaluator-fp32" and [stage.status for stage in target.stages] == ["pass"] * 5
    assert target.agreement.counts["kept"] > 5 and len(target.layers) > 8


def test_the_family_is_offered_for_its_outputs(installed, options):
    with pytest.raises(InputError, match=r"try --model yolox$"):
        api.run("yolov8", **options)
    with pytest.raises(InputError, match="yolox has no bundled weights"):
        api.run("yolox", out=options["out"])


def test_a_broken_entry_point_is_named(installed, options):
    (installed / "entry_points.txt").write_text("[parity.families]\nyolox = parity_extras.gone:YoloX")
    with pytest.raises(InputError, match=r"'yolox' \(parity_extras.gone:YoloX\) failed to load"):
        api.run("yolox", **options)


def test_the_manual_quotes_the_example():
    example = "\n".join(path.read_text() for path in PLUGIN.rglob("*") if path.suffix in (".py", ".toml"))
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    assert len(blocks) > 1 and all(block in example for block in blocks)
