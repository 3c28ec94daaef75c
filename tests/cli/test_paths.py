"""Paths as people have them: spaces, brackets, Chinese, `~`, and one stem twice."""

import shutil

import pytest

from parity import api
from tests.command import parity
from tests.gating import detector, scenes

ODD = "模型 [v2] (final)"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Eight labelled images, in two folders that use the same four names, and a model."""
    folder, data = tmp_path / ODD, scenes(8)
    for index, image in enumerate(sorted((data / "images").iterdir())):
        name = f"{('day', '夜 [1]')[index % 2]}/图 [{index // 2}]"
        for kind, source in (("images", image), ("labels", data / "labels" / f"{image.stem}.txt")):
            (path := folder / kind / f"{name}{source.suffix}").parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, path)
    detector(folder, "网 [1].onnx")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder / "labels")
    return folder


def passes(command, *arguments, **paths):
    status, printed = parity(command, *arguments, *(f"--{key}=~/{ODD}/{path}" for key, path in paths.items()))
    assert status == 0, printed


def test_dumps_and_labels_follow_images_that_share_a_stem(home):
    reference = {"weights": "网 [1].onnx", "images": "images"}
    passes("inputs", **reference, out="张量 [1]")
    passes("run", **reference, dumps="张量 [1]/inputs", out="报告 [1]")
    assert len(api.load_results(f"~/{ODD}/报告 [1]").targets[0].images) == 8
    passes("diff", f"~/{ODD}/报告 [1]/dumps/reference", f"~/{ODD}/张量 [1]/inputs", out="差 [1]")
    passes("report", f"~/{ODD}/报告 [1]", out="页 [1]")
    files = {"baseline": "基线 [1].json", "junit": "结果 [1].xml", "markdown": "结果 [1].md", "out": "门 [1]"}
    passes("gate", "--update-baseline", **reference, onnx="网 [1].onnx", labels="labels", **files)
    assert api.load_results(home / "门 [1]").targets[0].accuracy.figures[0].reference > 0.7
    assert all((home / name).exists() for name in (*files.values(), "差 [1]", "页 [1]"))


def test_a_case_file_with_a_glob_and_code_beside_it(home):
    passes("init", f"~/{ODD}/网 [1].onnx", images="images/day/*.jpg", out="案例 [1].toml")
    (home / "my code.py").write_text("def nms(rows):\n    return rows\n")
    results = api.run(f"~/{ODD}/案例 [1].toml", limit=1, candidates={"nms": f"~/{ODD}/my code.py:nms"})
    assert results.findings[0].stage == "nms"


def test_a_list_file_and_a_data_set_may_start_from_home(home):
    (home / "list.txt").write_text(f"~/{ODD}/images/day/图 [0].jpg", encoding="utf-8")
    (home / "data.yaml").write_text(f"path: ~/{ODD}\nval: list.txt", encoding="utf-8")
    passes("probes", weights="网 [1].onnx", images="data.yaml", out="探针 [1]")
    assert len(list((home / "探针 [1]/probes").iterdir())) == 6
