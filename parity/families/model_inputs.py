"""The inputs of a model that fits no family: what it takes, and where they come from."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from parity.core.case import QUANTISED, Case
from parity.core.errors import InputError
from parity.families.huggingface import HubModel
from parity.graph.model import Graph
from parity.graph.signature import graph_signature
from parity.io import hub
from parity.io.generated import COUNT, generate
from parity.io.samples import Samples
from parity.io.signature import Signature, is_mask, takes_an_image
from parity.io.tensor_inputs import find_tensors, names_tensors
from parity.io.text_inputs import find_texts


class ModelInputs:
    """It reads no weights, and runs no model."""

    def __init__(self, case: Case) -> None:
        self.case = case

    @cached_property
    def deployed(self) -> Graph | None:
        return _outline(self.case.deployed or self.case.onnx)

    @cached_property
    def hub_model(self) -> HubModel | None:
        return HubModel(str(self.case.weights), self.deployed) if hub.is_hub_model(self.case.weights) else None

    @cached_property
    def declared(self) -> Signature:
        """The reference's own, with each size that the deployed file fixes. A PyTorch model declares none."""
        graph = _outline(self.case.weights)
        own = graph_signature(graph) if graph else self.hub_model.signature() if self.hub_model else ()
        theirs = {spec.name: spec.shape for spec in self._deployed_signature}
        return tuple(
            replace(spec, shape=tuple(size or other for size, other in zip(spec.shape, shape, strict=True)))
            if len(shape := theirs.get(spec.name, ())) == len(spec.shape)
            else spec
            for spec in own
        )

    @property
    def signature(self) -> Signature:
        return self.declared or self._deployed_signature

    @property
    def on_photos(self) -> bool:
        """Whether the inputs are pictures, which go through `[preprocess]`."""
        case = self.case
        if case.images is None:
            return (not self.signature or takes_an_image(self.signature)) and not (
                case.input_shapes or case.input_ranges
            )
        return not self.is_text(case.images) and not names_tensors(case.images)

    def is_text(self, source: str) -> bool:
        """A .txt file may also list files, but not for a model that takes tokens, unless they hold tensors."""
        takes_tokens = any(spec.table or spec.name == "input_ids" for spec in self.signature)
        is_txt = Path(source).suffix.lower() in (".txt", ".tsv")
        return is_txt and bool(self.case.tokenizer or takes_tokens) and not names_tensors(source)

    def find(self, source: str | None) -> Samples:
        """Tensors or text; with no `source`, generated ones."""
        case = self.case
        if source is None:
            if not self.signature and not case.input_shapes:
                raise InputError(f"give --inputs or --input-shapes, since {case.weights} does not say what it takes")
            return generate(self.signature, case.limit or COUNT, case.input_shapes, case.input_ranges)
        if given := [name for name in ("input_shapes", "input_ranges") if getattr(case, name)]:
            raise InputError(f"--{given[0].replace('_', '-')} is for generated inputs; leave it or --inputs out")
        if not self.is_text(source):
            return find_tensors(source, self.declared, case.limit)
        if not (path := Path(source).expanduser()).is_file():
            raise InputError(f"{source}: no such file")
        # Padding shows a dropped mask. It also moves dynamic INT8's scales, and with them the results.
        masked = any(is_mask(spec.name) and spec.used for spec in self._deployed_signature)
        padded = not (self.deployed and self.deployed.precision in QUANTISED and masked)
        tokenizer = hub.load_tokenizer(self._tokenizer(source), case.trust)
        return find_texts(path, tokenizer, self.signature, padded)

    def _tokenizer(self, source: str) -> str:
        if self.case.tokenizer or self.hub_model:
            return str(self.case.tokenizer or self.case.weights)
        files = (Path(name).expanduser() for name in (self.case.weights, self.case.deployed, self.case.onnx) if name)
        folders = (folder for file in files for folder in list(file.absolute().parents)[:2])
        if (folder := next(filter(hub.has_tokenizer, folders), None)) is None:
            raise InputError(f"{source}: to read lines of text, give --tokenizer with a Hugging Face name or folder")
        return str(folder)

    @cached_property
    def _deployed_signature(self) -> Signature:
        return graph_signature(self.deployed) if self.deployed else ()


def _outline(name: str | None) -> Graph | None:
    path = Path(name or "").expanduser()
    return Graph.load(path, with_weights=False) if path.suffix.lower() == ".onnx" and path.is_file() else None
