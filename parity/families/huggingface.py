"""A Hugging Face model as the reference: which part of it is deployed, what it takes, and how it preprocesses."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from parity.core import cache
from parity.core.errors import InputError, one_line
from parity.families.base import Settings
from parity.families.recognition import NO_FAMILY, recognise_class
from parity.graph.model import Graph
from parity.io import hub
from parity.io.signature import ModelInput, Signature

if TYPE_CHECKING:
    from torch import nn

_SAMPLINGS = {0: "nearest", 2: "bilinear", 3: "cubic"}
"""By Pillow's numbers."""
_OPTIONAL_INPUTS = ("token_type_ids", "position_ids", "decoder_input_ids")


@dataclass(frozen=True)
class HubModel:
    source: str
    deployed: Graph | None = None
    """Its inputs and outputs tell whether the model's head, or its decoder, is deployed too."""

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (config := hub.read_config(self.source)):
            raise InputError(f"{self.source} has no config.json, so it is not a model that transformers can load")
        return config

    @property
    def family(self) -> str:
        if self._is_timm:
            return "classifier" if self.config.get("num_classes") else NO_FAMILY
        return recognise_class([f"transformers.models.{self._class_name}"])

    @cached_property
    def content(self) -> str:
        files = hub.weight_files(hub.folder_of(self.source, weights=True))
        versions = [cache.version(name) for name in ("transformers", "timm")]
        return cache.digest(*files, self.config, self._class_name, self._encoder_only, versions)

    def signature(self) -> Signature:
        """Empty for a kind of model whose inputs its configuration does not give."""
        config, given = self.config, self._deployed_inputs
        if "num_mel_bins" in config and "max_source_positions" in config:
            own = [
                ModelInput(
                    "input_features", "float32", (None, config["num_mel_bins"], 2 * config["max_source_positions"])
                )
            ]
        elif "conv_stride" in config:
            own = [ModelInput("input_values", "float32", (None, None))]
        elif "vocab_size" in config:
            own = [self._integers("input_ids"), self._integers("attention_mask")]
            given = given or ["token_type_ids"] * (config.get("type_vocab_size", 0) > 1)
        elif "num_channels" in config or self._is_timm:
            own = [ModelInput("pixel_values", "float32", (None, config.get("num_channels", 3), None, None))]
        else:
            return ()
        return (*own, *(self._integers(name) for name in _OPTIONAL_INPUTS if name in given))

    def settings(self) -> Settings:
        """What its image processor does."""
        processor = hub.read_config(self.source, "preprocessor_config.json")
        size, crop = processor.get("size"), processor.get("crop_size") if processor.get("do_center_crop") else None
        if not size:
            return {}
        shortest = size.get("shortest_edge") if isinstance(size, dict) else size
        sides = _sides(crop or size)
        fraction = processor.get("crop_pct") or (sides[0] / shortest if crop and shortest else None)
        preprocess = {"fit": "crop" if fraction else "stretch", "crop_fraction": min(fraction or 1.0, 1.0)}
        preprocess |= {"sampling": _SAMPLINGS.get(processor.get("resample", 2), "cubic"), "antialias": True}
        if processor.get("do_normalize", True) and "image_mean" in processor:
            preprocess |= {"mean": processor["image_mean"], "std": processor["image_std"]}
        return {"imgsz": sides, "preprocess": preprocess}

    def load(self, trust: bool) -> "nn.Module":
        folder = hub.folder_of(self.source, weights=True)
        package = hub.library("timm" if self._is_timm else "transformers", self.source)
        try:
            if self._is_timm:
                return package.create_model(f"local-dir:{folder}", pretrained=True)
            package.logging.set_verbosity_error()
            package.logging.disable_progress_bar()
            # Eager attention has a tensor for each step, as exports do.
            options = {"attn_implementation": "eager", "trust_remote_code": trust}
            model = getattr(package, self._class_name, package.AutoModel).from_pretrained(folder, **options)
        except Exception as error:  # Each architecture has its own errors.
            raise InputError(f"{self.source} cannot be loaded ({one_line(error)})") from error
        model.config.use_cache = False
        return model.get_encoder() if self._encoder_only else model

    @property
    def _is_timm(self) -> bool:
        return "pretrained_cfg" in self.config and "architectures" not in self.config

    @property
    def _deployed_inputs(self) -> Collection[str]:
        return [spec.name for spec in self.deployed.inputs] if self.deployed else []

    @property
    def _encoder_only(self) -> bool:
        decodes_tokens = self.config.get("is_encoder_decoder") and "num_queries" not in self.config
        return bool(decodes_tokens) and "decoder_input_ids" not in self._deployed_inputs

    @property
    def _class_name(self) -> str:
        outputs = {spec.name for spec in self.deployed.outputs} if self.deployed else set()
        headless = "logits" not in outputs and not outputs.isdisjoint({"last_hidden_state", "token_embeddings"})
        return "AutoModel" if headless else (self.config.get("architectures") or ["AutoModel"])[0]

    def _integers(self, name: str) -> ModelInput:
        table = self.config.get("type_vocab_size", 1) if name == "token_type_ids" else self.config.get("vocab_size")
        return ModelInput(name, "int64", (None, None), table if name.endswith(("input_ids", "type_ids")) else None)


def _sides(size: Any) -> list[int]:
    if not isinstance(size, dict):
        return [size, size]
    return [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
