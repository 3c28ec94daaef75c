"""Any model, on inputs from .npz files."""

import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from parity import api
from parity.core.errors import InputError
from parity.core.tensors import first
from parity.graph.convert import to_float_type
from parity.graph.model import Graph
from parity.models.job import Job
from parity.models.reference import Reference
from tests import edits
from tests.families import transformer


@pytest.fixture
def options(tmp_path):
    return {
        "weights": "tests.families.transformer:build",
        "images": transformer.write_texts(tmp_path),
        "out": tmp_path / "out",
    }


def test_a_transformer_passes_on_texts_of_several_lengths(options):
    results = api.run(backend="torch,onnxruntime", precision="fp32,fp16,int8", **options)
    assert (results.case, results.verdict) == ("custom", "pass"), (results.reason, results.findings)
    assert len(results.targets) == 5 and all(len(target.layers) > 15 for target in results.targets)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_wrong_weights_are_found_at_their_layer(precision, options, tmp_path):
    graph = Reference(Job.of(**options)).graph
    model = edits.change_weights(graph.model, graph.by_name["/blocks.1/key/MatMul"], lambda weights: weights * 1.2)
    model = model if precision == "fp32" else to_float_type(Graph(model), "fp16").model
    (finding,) = api.run(onnx=edits.saved(model, tmp_path), **options).findings
    assert (finding.layer, finding.module, finding.cause) == ("/blocks.1/key/MatMul", "blocks.1.key", "weights")


def test_a_bad_scale_is_found_at_its_layer(options, tmp_path):
    graph = Reference(Job.of(**options)).converted("int8")
    node = next(
        node
        for node in graph.consumers[graph.by_name["/blocks.0/first/LayerNormalization"].output[0]]
        if node.op_type == "QuantizeLinear"
    )
    model = graph.copy_model()
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    scale.raw_data = (graph.constant(scale.name) / np.float32(30)).tobytes()
    finding = api.run(onnx=edits.saved(model, tmp_path), **options).findings[0]
    assert (finding.layer, finding.cause) == ("/blocks.0/first/LayerNormalization", "clipping")


class Attention(nn.Module):
    def __init__(self, hide, gain=1.0):
        super().__init__()
        self.hide, self.gain = hide, gain

    def forward(self, x, mask):
        return self.hide((x * self.gain) @ x.transpose(1, 2), mask[:, None]).softmax(-1) @ x


def added(lowest):
    return lambda scores, mask: scores + torch.where(mask > 0, 0.0, lowest)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Attention(added(torch.finfo(torch.float32).min)), None),
        (Attention(lambda scores, mask: scores.masked_fill(mask == 0, -1e9)), None),
        (Attention(lambda scores, mask: scores + (1 - mask) * -1e9), "fp16-overflow"),
        (Attention(added(-1e9), gain=3e3), "fp16-overflow"),
    ],
    ids=["lowest float", "filled", "zero times infinity", "scores too large"],
)
def test_a_mask_may_overflow_where_it_does_no_harm(model, cause, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(0, 3, (1, 12, 8)), mask=np.arange(12.0)[None] // 6)
    results = api.run(
        weights=model, images=tmp_path / "a.npz", backend="onnxruntime", precision="fp16", out=tmp_path / "out"
    )
    assert results.verdict == ("fail" if cause else "pass"), (results.reason, results.findings)
    assert [finding.cause for finding in results.findings[:1]] == ([cause] if cause else [])


def test_unnamed_arrays_go_in_by_position(tmp_path):
    np.savez(tmp_path / "a.npz", np.eye(3)[None], np.ones((1, 3), ">f4"))
    results = api.run(
        weights=Attention(added(-1e4)), images=tmp_path, backend="onnxruntime", precision="fp32", out=tmp_path / "out"
    )
    assert results.verdict == "pass", (results.reason, results.findings)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("a", {"ids": [[1]], "masks": [[1]]}, "takes no 'masks'; it takes ids, scale, mask"),
        ("z", {"ids": [[1]]}, "z.npz holds ids, but the first file mask, ids"),
        ("z", {"ids": ["cat"], "mask": [[1]]}, "z.npz: each input must be an array of numbers"),
        ("z", {"ids": np.array([{}]), "mask": [[1]]}, "z.npz: not a readable NumPy file"),
        ("z", {"ids": [1], "mask": [[1]]}, "ids does not have the same number of axes"),
    ],
)
def test_unusable_inputs_are_refused(name, arrays, message, options):
    np.savez(options["images"] / f"{name}.npz", **arrays)
    with pytest.raises(InputError, match=message):
        api.run(**options)


def test_there_are_no_bundled_weights(tmp_path):
    with pytest.raises(InputError, match="give --weights"):
        api.run("custom", out=tmp_path)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, length = tmp_path_factory.mktemp("program") / "encoder.pt2", {1: torch.export.Dim("length", max=64)}
    inputs = {"ids": torch.ones(1, 7, dtype=torch.long), "scale": None, "mask": torch.ones(1, 7, dtype=torch.long)}
    shapes = {"ids": length, "scale": None, "mask": length}
    torch.export.save(torch.export.export(transformer.build().eval(), (), inputs, dynamic_shapes=shapes), path)
    return path


def test_a_saved_program_is_the_model_that_it_came_from(program, options):
    saved = options | {"weights": program}
    for wanted, got in zip(
        *(Reference(Job.of(**side)).example_outputs.values() for side in (options, saved)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-6)
    results = api.run(precision="fp32,fp16", **saved)
    assert results.verdict == "pass", (results.reason, results.findings)
    targets = {target.name: target for target in results.targets}
    assert targets["torch-fp16"].status == "skip" and len(targets["onnxruntime-fp16"].layers) > 30


def edited(program, folder, member, change):
    with zipfile.ZipFile(program) as source, zipfile.ZipFile(folder / "edited.pt2", "w") as archive:
        for name in source.namelist():
            archive.writestr(name, change(source.read(name)) if name.endswith(member) else source.read(name))
    return folder / "edited.pt2"


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("model.json", b"torch.ops.aten.tanh.default", b"torch.os.getcwd"),
        ("model.json", b'"expr_str": "Symbol(', b'"expr_str": "print('),
        ("model.json", b'"pool.weight"', b'"pool.weight; print()"'),
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
    ],
    ids=["operator", "size", "name", "pickle"],
)
def test_a_program_that_could_run_code_is_refused(member, old, new, program, options, tmp_path):
    options["weights"] = edited(program, tmp_path, member, lambda content: content.replace(old, new))
    with pytest.raises(InputError, match=r"edited\.pt2 could run code.*--trust"):
        api.run(**options)


def test_a_program_saved_on_a_gpu_loads_without_one(program, options, tmp_path):
    moved = edited(
        program, tmp_path, ".json", lambda text: text.replace(b'"cpu", "index": null', b'"cuda", "index": 0')
    )
    assert b'"cuda"' in moved.read_bytes()
    assert first(Reference(Job.of(**options | {"weights": moved})).example_outputs).shape == (1, 9, 32)


class Prints:
    def __reduce__(self):
        return print, ("ran",)


def test_a_programs_guards_and_sample_inputs_are_never_run(program, options, tmp_path, capsys):
    torch.save(Prints(), tmp_path / "samples.pt")
    changes = {
        "model.pt": lambda _: (tmp_path / "samples.pt").read_bytes(),
        "model.json": lambda content: json.dumps(json.loads(content) | {"guards_code": ["print('ran') is None"]}),
    }
    for member, change in changes.items():
        assert Reference(Job.of(**options | {"weights": edited(program, tmp_path, member, change)})).module(
            torch.ones(1, 3).long(), torch.ones(1, 3).long()
        )
    assert "ran" not in capsys.readouterr().out


def test_a_damaged_program_is_refused(options, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(b"PK\3\4")
    with pytest.raises(InputError, match=r"cut\.pt2: not a \.pt2 program"):
        api.run(**options | {"weights": tmp_path / "cut.pt2"})
