"""Any model from one line: `python -m benchmarks.any_model verdicts|flips|speed`. It downloads from Hugging Face.

verdicts  ONNX's `light` models against themselves, and four transformers, each exported as it is and with one fault.
flips     Dynamic INT8 DistilBERT on made-up sentences: Parity's share of flipped labels, and ONNX Runtime's own.
speed     Whole processes, against `polygraphy run` on the same two files.
"""

import argparse
import copy
import itertools
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from benchmarks.measure import PARITY, measure
from parity import api

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT = ("input_ids", "attention_mask")
TRANSFORMERS = {
    SST2: ("AutoModelForSequenceClassification", "logits"),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", "last_hidden_state"),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "logits"),
    "openai/whisper-tiny": ("AutoModel", "last_hidden_state"),
}
SUBJECTS = ("The film", "The plot", "The acting", "The ending", "The script", "The music", "The sequel", "The cast")
OPINIONS = ("slow but moving", "fine", "not bad", "long", "ambitious but uneven", "odd", "quiet", "familiar", "dark")
OPINIONS += ("loud and fast", "simple", "hard to forget", "what you would expect", "sweet but thin", "messy yet fun")


class Called(nn.Module):
    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        given = dict(zip(self.names, tensors, strict=True))
        if self.names == TEXT[:1]:
            given["attention_mask"] = torch.ones_like(tensors[0])
        return self.model(**given)[0]


def load(name: str) -> Any:
    import transformers

    model = getattr(transformers, TRANSFORMERS[name][0]).from_pretrained(name)
    model.config.use_cache = False
    return model.encoder if "whisper" in name else model


def export(model: nn.Module, name: str, path: Path, names: tuple[str, ...] = TEXT) -> Path:
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    arguments, axes = (mask * 9, mask)[: len(names)], {key: {0: "batch", 1: "length"} for key in names}
    if "whisper" in name:
        arguments, names, axes = (torch.zeros(1, 80, 3000),), ("input_features",), {}
    options: dict[str, Any] = {"input_names": names, "output_names": TRANSFORMERS[name][1:], "dynamic_axes": axes}
    torch.onnx.export(Called(model, names).eval(), arguments, path, dynamo=False, opset_version=17, **options)
    return path


def faults(model: nn.Module, name: str) -> Iterator[tuple[str, nn.Module, tuple[str, ...], str, str | None]]:
    """Each one's name, model and inputs, and the module and cause that should be named."""
    yield "sound", model, TEXT, "", None
    place, gelu = [(path, one) for path, one in model.named_modules() if "GELU" in type(one).__name__][1]
    other = copy.deepcopy(model)
    other.set_submodule(place, nn.GELU("none" if "New" in type(gelu).__name__ else "tanh"))
    yield "other GELU", other, TEXT, place, "changed-operator"
    other = copy.deepcopy(model)
    place, norm = next((path, one) for path, one in other.named_modules() if isinstance(one, nn.LayerNorm))
    norm.eps = 1e-5 if norm.eps < 1e-6 else 1e-3
    yield "other epsilon", other, TEXT, place, "changed-attribute"
    if "whisper" not in name:
        yield "no mask", model, TEXT[:1], "", "missing-node"


def verdicts(folder: Path, arguments: argparse.Namespace) -> None:
    options = {"out": folder / "out", "limit": arguments.limit}
    for path in sorted(Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx")):
        if arguments.only in path.name:
            results = api.run(weights=path, deployed=path, **options)
            print(f"{path.name}: {results.verdict} {results.reason}")
    for name in (name for name in TRANSFORMERS if arguments.only in name):
        for fault, model, names, module, cause in faults(load(name), name):
            if arguments.fault not in fault:
                continue
            results = api.run(weights=name, deployed=export(model, name, folder / "model.onnx", names), **options)
            first = next(iter(results.findings), None)
            placed = first and first.module and (not module or module.startswith(first.module))
            right = results.verdict == "pass" if cause is None else first and first.cause == cause and placed
            named = f"{first.module} ({first.cause}): {first.message}" if first else results.reason
            print(f"{name}, {fault}: {results.verdict}{'' if right else ' WRONG'} {named}")


def flips(folder: Path, arguments: argparse.Namespace) -> None:
    import onnxruntime as ort
    import transformers
    from onnxruntime.quantization import quantize_dynamic

    files = export(load(SST2), SST2, folder / "float.onnx"), folder / "int8.onnx"
    quantize_dynamic(*files)
    lines = [f"{subject} is {opinion}." for subject, opinion in itertools.product(SUBJECTS, OPINIONS)]
    (folder / "texts.txt").write_text("\n".join(lines))
    results = api.run(weights=SST2, deployed=files[1], inputs=folder / "texts.txt", out=folder / "out")
    tokenizer, sessions = transformers.AutoTokenizer.from_pretrained(SST2), list(map(ort.InferenceSession, files))
    feeds = [{name: tokenizer(line, return_tensors="np")[name] for name in TEXT} for line in lines]
    labels = np.array([[session.run(None, one)[0].argmax() for one in feeds] for session in sessions])
    (target,) = results.targets
    print(f"Parity: {target.drop}; counted apart: {np.mean(labels[0] != labels[1]):.4f}")
    print(*(f"{finding.layer}: {finding.message}" for finding in results.findings), *target.notes, sep="\n")


def speed(folder: Path, arguments: argparse.Namespace) -> None:
    import timm

    np.save(folder / "x.npy", np.random.default_rng(0).random((8, 3, 224, 224), np.float32))
    loader = f"def load_data():\n    return ({{'x': x[None]}} for x in numpy.load({str(folder / 'x.npy')!r}))\n"
    (folder / "loader.py").write_text(f"import numpy\n{loader}")
    polygraphy = [Path(sys.executable).with_name("polygraphy"), "run", "--onnxrt"]
    polygraphy += ["--data-loader-script", folder / "loader.py"]
    for name in (name for name in ("resnet18", "resnet50", "vit_base_patch16_224") if arguments.only in name):
        a, b, saved = folder / "a.onnx", folder / "b.onnx", folder / "outputs.json"
        model = timm.create_model(name, pretrained="resnet" in name).eval()
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), a, input_names=["x"], dynamo=False)
        onnx.save(onnx.shape_inference.infer_shapes(onnx.load(a)), b)
        ours = [*PARITY, "run", a, b, "--inputs", folder / "x.npy", "--out", folder / "out"]
        for label, own, theirs in (("outputs", ["--no-layers"], []), ("layers", [], ["--onnx-outputs", "mark", "all"])):
            steps = (a, "--save-outputs"), (b, "--load-outputs")
            peer = sum(
                measure(*polygraphy[:2], file, *polygraphy[2:], step, saved, *theirs).seconds for file, step in steps
            )
            wall = measure(*ours, *own, PARITY_CACHE=folder / name / label).seconds
            print(f"{name}, {label}: {wall:.1f} s; Polygraphy {peer:.1f} s; {peer / wall:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["verdicts", "flips", "speed"])
    parser.add_argument("--only", default="", help="part of a model's name")
    parser.add_argument("--fault", default="", help="part of a fault's name")
    parser.add_argument("--limit", type=int, help="the number of inputs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        {"verdicts": verdicts, "flips": flips, "speed": speed}[arguments.what](Path(folder), arguments)


if __name__ == "__main__":
    main()
