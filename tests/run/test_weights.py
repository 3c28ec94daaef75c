import http.server
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from parity.core.errors import InputError
from parity.models.job import Job
from parity.models.reference import Reference
from parity.models.weights import Weights


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served, work = tmp_path / "served", tmp_path / "work"
    served.mkdir()
    work.mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("PARITY_WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.chdir(work)
        yield served
        server.shutdown()


def test_released_weights_are_downloaded_once(mirror):
    (mirror / "yolov8n.pt").write_bytes(b"first")
    assert Weights(Job.of(weights="yolov8n.pt")).path.read_bytes() == b"first"
    (mirror / "yolov8n.pt").write_bytes(b"second")
    assert Weights(Job.of(weights="yolov8n.pt")).path.read_bytes() == b"first"


@pytest.mark.parametrize("name", ["yolov8s.pt", "best.pt"])
def test_missing_weights_are_never_replaced_by_others(mirror, name):
    (mirror / "best.pt").write_bytes(b"not a release")
    with pytest.raises(InputError, match=f"{name}: no such file"):
        Weights(Job.of(weights=name))
    assert not list(Path().iterdir())


class Custom(torch.nn.Identity):
    pass


def test_foreign_code_in_a_checkpoint_needs_trust(tmp_path):
    torch.save({"model": Custom()}, tmp_path / "custom.pt")
    with pytest.raises(InputError, match=r"would run code from .*Custom"):
        Weights(Job.of(weights=tmp_path / "custom.pt")).module  # noqa: B018
    assert isinstance(Weights(Job.of(weights=tmp_path / "custom.pt", trust=True)).module, Custom)


def test_a_state_dict_and_a_damaged_file_are_explained(tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "state.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "state.pt").read_bytes()[:200])
    for name, message in [("state.pt", "holds weights but no model"), ("cut.pt", "not a readable PyTorch checkpoint")]:
        with pytest.raises(InputError, match=message):
            Weights(Job.of(weights=tmp_path / name)).module  # noqa: B018


def test_a_live_module_is_left_as_it_was():
    module = torch.nn.Conv2d(3, 3, 1).half().train()
    assert not Weights(Job.of(weights=module)).module.training
    assert module.training and module.weight.dtype == torch.float16


def test_a_quantised_reference_is_refused(data, photos):
    with pytest.raises(InputError, match="must be float"):
        Reference(Job.of(weights=data / "deployed/yolov8n_320_qdq.onnx", images=photos))
