"""Two files, or a Hugging Face folder and a file, with no options: the verdict, the task's metric and the cause."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from parity import api
from parity.accuracy.choice import metric_for
from parity.core.errors import InputError
from parity.core.tensors import first
from parity.diagnose.blame import Ablation
from parity.families.model_inputs import ModelInputs
from parity.graph.model import Graph
from parity.io.quiet import no_warnings
from parity.models.job import Job
from parity.models.reference import Reference
from tests.families.tiny_bert import export, write_bert

TEXTS = [np.random.default_rng(index).integers(120, size=6 + index % 3) for index in range(60)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bert")


@pytest.fixture(scope="module")
def bert(folder):
    model = write_bert(folder)
    with torch.no_grad():  # With the boundary among the texts, rounding flips some of them.
        leads = torch.cat([model(torch.tensor([[2, *(text + 5), 3]])).logits.diff() for text in TEXTS])
        model.classifier.bias[0] += leads.quantile(0.5)
    model.save_pretrained(folder)
    export(model, folder / "model.onnx")
    quantize_dynamic(folder / "model.onnx", folder / "int8.onnx")
    (folder / "texts.txt").write_text("".join(" ".join(f"word{n}" for n in text) + "\r\n\r\n" for text in TEXTS))
    return model


@pytest.fixture
def run(bert, folder, tmp_path):
    def check(deployed, front=api.run, **options):
        return front(**{"weights": folder / "model.onnx", "deployed": deployed, "out": tmp_path / "out"} | options)

    return check


def logits(path):
    """Without Parity: [CLS] is 2, [SEP] is 3, and the words start at 5."""
    session = ort.InferenceSession(path)
    rows = (np.array([[2, *(text + 5), 3]]) for text in TEXTS)
    return np.array([session.run(None, {"input_ids": x, "attention_mask": np.ones_like(x)})[0][0] for x in rows])


def test_one_file_alone_passes_on_generated_inputs(run):
    results = run(None)
    assert (results.verdict, results.case) == ("pass", "custom"), (results.reason, results.findings)
    assert "8 generated inputs" in results.headline


def test_a_hugging_face_folder_is_a_reference(run, folder):
    results = run(folder / "model.onnx", weights=folder, limit=3)
    assert results.verdict == "pass", (results.reason, results.findings)
    assert results.class_names == ["bad", "good"] and len(results.targets[0].layers) > 60


def test_a_file_without_the_head_is_judged_as_embeddings(run, bert, folder, tmp_path):
    encoder = export(bert.bert, tmp_path / "encoder.onnx", output="last_hidden_state")
    results = run(encoder, weights=folder, inputs=folder / "texts.txt", limit=12)
    (target,) = results.targets
    assert (results.verdict, target.drop.metric) == ("pass", "cosine"), (results.reason, results.findings)
    assert any("pooler_output" in note for note in target.notes)


def changed(model, path, value):
    model = copy.deepcopy(model)
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)
    return model


GELU, NORM = "bert.encoder.layer.1.intermediate.intermediate_act_fn", "bert.embeddings.LayerNorm"


@pytest.mark.parametrize(
    ("change", "options", "module", "cause", "words"),
    [
        (
            (GELU, nn.GELU("tanh")),
            {},
            GELU,
            "changed-operator",
            "GELU with Tanh, but the reference computes GELU with Erf",
        ),
        ((GELU, nn.ReLU()), {}, GELU, "changed-operator", "it computes Relu"),
        ((f"{NORM}.eps", 1e-5), {}, NORM, "changed-attribute", "epsilon is 1e-05, but the reference's is 1e-12"),
        (
            (f"{NORM}.eps", 1e-5),
            {"opset": 14},
            NORM,
            "changed-attribute",
            "epsilon is 1e-05, but the reference's is 1e-12",
        ),
        (None, {"names": ["input_ids"]}, "bert.encoder.layer.0.attention.self", "missing-node", "input attention_mask"),
    ],
    ids=["tanh for erf", "relu for gelu", "epsilon", "epsilon written out", "dropped mask"],
)
def test_a_changed_node_is_named_with_its_cause(run, bert, tmp_path, change, options, module, cause, words):
    model = changed(bert, *change) if change else bert
    finding = run(export(model, tmp_path / "changed.onnx", **options), limit=3).findings[0]
    assert (finding.module, finding.cause) == (f"model.{module}", cause)
    assert words in finding.message and "FP32" not in finding.fix


def test_an_attribute_is_given_with_both_values(tmp_path):
    with no_warnings():
        network = nn.Sequential(nn.Linear(6, 6), nn.Hardsigmoid(), nn.Linear(6, 3))
        torch.onnx.export(network, (torch.ones(1, 6),), tmp_path / "a.onnx", dynamo=False)
    model = onnx.load(tmp_path / "a.onnx")
    del model.graph.node[1].attribute[:]
    onnx.save(model, tmp_path / "b.onnx")
    (finding,) = api.run(weights=tmp_path / "a.onnx", deployed=tmp_path / "b.onnx", out=tmp_path / "out").findings
    assert (finding.layer, finding.module, finding.cause) == ("/1/HardSigmoid", "1", "changed-attribute")
    assert "its attribute alpha is 0.2, but the reference's is 0.166667" in finding.message


def test_a_fused_graph_keeps_its_layers(run, bert, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    def fused(model):
        model = copy.deepcopy(model)
        model.config._attn_implementation = "eager"
        optimize_model(str(export(model, tmp_path / "a.onnx")), "bert", 4, 32).save_model_to_file(
            str(tmp_path / "b.onnx")
        )
        return run(tmp_path / "b.onnx", limit=2)

    (target,) = fused(bert).targets
    assert target.status == "pass" and len(target.layers) > 15
    assert any("SkipLayerNormalization" in note for note in target.notes)
    broken = copy.deepcopy(bert)
    broken.bert.encoder.layer[1].attention.self.key.weight.data *= 1.2
    (finding,) = fused(broken).findings
    assert finding.cause == "weights"


def test_generated_inputs_cannot_pass_a_quantised_file(run, folder):
    results = run(folder / "int8.onnx", limit=2)
    assert results.verdict == "error" and "generated inputs" in results.reason


def test_label_flips_are_counted_and_the_costliest_layer_is_named(run, folder):
    flips = (logits(folder / "model.onnx").argmax(1) != logits(folder / "int8.onnx").argmax(1)).sum()
    results = run(folder / "int8.onnx", inputs=folder / "texts.txt")
    (target,) = results.targets
    assert flips and (target.drop.metric, target.drop.value) == ("label agreement", pytest.approx(flips / 60))
    assert any("costs most" in note for note in target.notes) or results.findings[0].layer
    assert results.targets[0].images[0].name.startswith("001_word")


def test_a_few_texts_with_no_flip_do_not_pass_a_quantised_file(run, folder, tmp_path):
    same = logits(folder / "model.onnx").argmax(1) == logits(folder / "int8.onnx").argmax(1)
    lines = np.array([line for line in (folder / "texts.txt").read_text().split("\n") if line])
    (tmp_path / "few.txt").write_text("\n".join(lines[same][:8]))
    (target,) = run(folder / "int8.onnx", inputs=tmp_path / "few.txt", no_layers=True).targets
    assert (target.drop.value, target.status, target.undecided) == (0, "error", True)


def test_the_rounding_of_a_position_table_is_no_wrong_layer(run, folder):
    (target,) = run(folder / "int8.onnx", weights=folder, inputs=folder / "texts.txt", limit=3).targets
    assert len(target.layers) > 50 and [layer.name for layer in target.layers if layer.wrong] == []


def test_the_gate_measures_accuracy_against_a_list_of_labels(run, folder, tmp_path):
    truth = logits(folder / "model.onnx").argmax(1)
    truth[:6] = 1 - truth[:6]
    lost = 0.9 - (logits(folder / "int8.onnx").argmax(1) == truth).mean()
    (tmp_path / "labels.txt").write_text("\n".join(map(str, truth)))
    options = {"inputs": folder / "texts.txt", "labels": tmp_path / "labels.txt", "no_layers": True}
    drop = run(folder / "int8.onnx", api.gate, **options).targets[0].drop
    assert (drop.metric, drop.measured, drop.value) == ("accuracy", True, pytest.approx(lost))
    (tmp_path / "labels.txt").write_text("0\n1\n")
    with pytest.raises(InputError, match="has 2 labels for 60 inputs"):
        run(folder / "int8.onnx", api.gate, **options)


def test_the_users_own_metric_decides(run, folder, tmp_path):
    (tmp_path / "own.py").write_text("def gap(a, b):\n    return 100 * abs(a['logits'] - b['logits']).max()\n")
    options = {"inputs": folder / "texts.txt", "metric": f"{tmp_path}/own.py:gap", "limit": 4, "no_layers": True}
    (target,) = run(folder / "int8.onnx", **options).targets
    gaps = np.abs(logits(folder / "model.onnx") - logits(folder / "int8.onnx"))[:4].max(1)
    assert (target.status, target.drop.metric) == ("fail", "gap")
    assert target.drop.value == pytest.approx(100 * gaps.mean(), rel=0.05)


def test_blame_undoes_quantised_embeddings(bert, folder):
    reference = Reference(Job.of(weights=folder / "model.onnx", limit=2))
    cases = [(sample, reference.trace(sample)) for sample in reference.samples]
    ablation = Ablation(reference.graph, Graph.load(folder / "int8.onnx"), reference.pipeline, cases)
    assert sum("embeddings/Gather" in site.layer for site in ablation.sites if site.weights) == 3
    assert not ablation.unpaired and ablation.evaluate([{}])[0].loss < 1e-5


def reference_of(module, tmp_path, **arrays):
    np.savez(tmp_path / "x.npz", **arrays)
    return Reference(Job.of(weights=module, inputs=tmp_path / "x.npz"))


def test_a_language_model_is_judged_on_its_real_tokens(tmp_path):
    class Model(nn.Embedding):
        def forward(self, ids, mask):
            return super().forward(ids)

    reference = reference_of(Model(9, 6000), tmp_path, ids=np.arange(8)[None], mask=(np.arange(8)[None] < 5) * 1)
    trace = reference.trace(sample := reference.samples[0])
    scores = first(trace["engine"]).copy()
    scores[0, 4:] *= -1
    other = trace | {"engine": {"output0": scores}}
    pipeline, metric = reference.pipeline, metric_for(reference.pipeline, reference.case)
    assert pipeline.describe(pipeline.agreement(trace, other)).startswith("1 of 5 next tokens flip (20.0%), KL")
    rows = metric.drop_terms(metric.keep(sample, trace), metric.keep(sample, other))
    assert (metric.estimated_figure(rows), metric.expected_drop(rows)) == ("next-token agreement", 0.2)


def test_embeddings_are_judged_by_cosine_and_neighbours(tmp_path):
    angles = np.arange(8) ** 1.5 / 10
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    np.save(tmp_path / "x.npy", vectors)
    reference = Reference(Job.of(weights=nn.Identity(), inputs=tmp_path / "x.npy", metric="embeddings"))
    metric = metric_for(reference.pipeline, reference.case)

    def terms(change):
        kept = [
            [metric.keep(one, {"engine": {"output0": side[None]}}) for side in (row, change(index, row))]
            for index, (one, row) in enumerate(zip(reference.samples, vectors, strict=True))
        ]
        return np.concatenate([metric.drop_terms(*pair) for pair in kept])

    turned = terms(lambda _, row: 3 * row @ [[np.cos(0.2), np.sin(0.2)], [-np.sin(0.2), np.cos(0.2)]])
    assert metric.expected_drop(turned) == pytest.approx(1 - np.cos(0.2))
    assert metric.remarks(turned)[0].startswith("neighbour agreement is 100.0%")
    assert "100.0%" not in metric.remarks(terms(lambda index, _: vectors[index * 3 % 8]))[0]


def test_an_image_model_of_no_family_runs_on_photos(photos, tmp_path):
    options = {"weights": nn.Conv2d(3, 5, 3), "inputs": photos, "limit": 2, "imgsz": 32, "preprocess": {"divisor": 2}}
    reference = Reference(Job.of(**options))
    assert reference.case.family == "custom" and first(reference.example).max() > 100
    assert api.run(backend="onnxruntime", out=tmp_path, **options).verdict == "pass"


def test_an_old_model_whose_weights_are_computed(tmp_path):
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    results = api.run(weights=path, deployed=path, limit=1, out=tmp_path)
    assert results.verdict == "pass", (results.reason, results.findings)


def test_an_image_processors_settings_are_read(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["ViTForImageClassification"], "num_channels": 3}')
    processor = {"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": True, "resample": 3}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    job = Job.of(weights=tmp_path)
    case = job.case_with(ModelInputs(job.case).hub_model.settings())
    assert (case.family, case.imgsz, case.preprocess.crop_fraction) == ("classifier", (224, 224), 0.875)
    assert (case.preprocess.sampling, case.preprocess.std) == ("cubic", (0.25,) * 3)


def test_text_needs_a_tokenizer(bert, folder, tmp_path):
    (alone := tmp_path / "a" / "b" / "model.onnx").parent.mkdir(parents=True)
    alone.write_bytes((folder / "model.onnx").read_bytes())
    with pytest.raises(InputError, match="give --tokenizer"):
        api.run(weights=alone, inputs=folder / "texts.txt", out=tmp_path / "out")
