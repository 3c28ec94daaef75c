"""A tiny BERT as a Hugging Face folder, and exports of it with one thing changed."""

import copy

import pytest
import torch
from torch import nn

from parity.io.quiet import no_warnings

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{index}" for index in range(120))]


def write_bert(folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=len(WORDS), id2label={0: "bad", 1: "good"}, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.25)
    model.bert.embeddings.position_embeddings.weight.data[-1, 0] = 0.8  # Real tables have such outliers.
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return model


class Exported(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def export(model, path, names=("input_ids", "attention_mask"), output="logits", opset=17):
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    axes = {name: {0: "batch", 1: "length"} for name in names}
    with no_warnings():
        torch.onnx.export(
            Exported(copy.deepcopy(model), names).eval(),
            (mask * 9, mask)[: len(names)],
            path,
            input_names=list(names),
            output_names=[output],
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return path
