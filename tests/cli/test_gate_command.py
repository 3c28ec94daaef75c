"""`parity gate`, and the gate under pytest, as users run them."""

import subprocess
import sys
from xml.etree import ElementTree

from typer.testing import CliRunner

from parity.cli.main import app
from parity.core.results import Finding, Results, Target
from parity.report.gate import junit
from parity.report.markdown import markdown
from tests.gating import flags, options, saved_results


def test_a_floor_fails_the_command_and_ci_gets_its_files(tmp_path):
    given = options(tmp_path) | {"floor": "mAP50=0.9999", "junit": tmp_path / "ci" / "gate.xml"}
    done = CliRunner().invoke(app, ["gate", *flags(given)])
    assert done.exit_code == 1, done.output
    assert "under its floor" in done.output
    results = saved_results(tmp_path)
    accuracy = results["targets"][0]["accuracy"]
    assert [finding["stage"] for finding in results["findings"]] == ["accuracy"]
    suite = ElementTree.parse(given["junit"]).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert "under its floor" in suite.find("testcase/failure").get("message")
    summary = (tmp_path / "out" / "summary.md").read_text()
    assert summary.startswith("## Parity gate: failed")
    assert f"| onnxruntime-fp32 | mAP50-95 | {accuracy['reference_map']:.4f} | {accuracy['map']:.4f} |" in summary


def test_names_stay_text_in_junit_and_markdown():
    name = "<b>猫|\x07 @team [x](y)\udcff"
    finding = Finding(target="t", stage="engine", layer=name, message=name)
    results = Results(verdict="fail", headline=name, targets=[Target(name="t", status="fail")], findings=[finding])
    assert "<b>猫|" in ElementTree.fromstring(junit(results)).find(".//failure").text
    assert r"\<b\>猫\|\\x07 @&#8203;team \[x\](y)" in markdown(results)


def test_pytest_gets_an_item_for_each_target(tmp_path):
    given = options(tmp_path) | {"onnx": None, "backend": "onnxruntime", "precision": "fp32,fp16", "limit": 8}
    given = {key: value for key, value in given.items() if value} | {"max_drop": 0.05, "baseline": "baseline.json"}
    command = [sys.executable, "-m", "pytest", "parity", *flags(given), "-n2", "--junitxml=junit.xml"]
    missing = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert missing.returncode
    assert "no such baseline" in missing.stderr
    done = subprocess.run([*command, "--update-baseline"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "junit.xml").read_text().count('name="accuracy[') == 2
    assert all(target["accuracy"]["map"] > 0.8 for target in saved_results(tmp_path)["targets"])
    assert "onnxruntime-fp16" in (tmp_path / "baseline.json").read_text()
