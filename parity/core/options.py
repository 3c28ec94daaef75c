"""The options that the commands and the pytest front share. Imported by every pytest run, so it stays light."""

from typing import NamedTuple


class Option(NamedTuple):
    name: str
    kind: type
    metavar: str
    help: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


OPTIONS = (
    Option("model", str, "NAME", "A model family, such as yolov8 (the default), or a case file."),
    Option(
        "weights", str, "FILE", "The reference: checkpoint, float .onnx, .pt2 or module:function. Default: bundled."
    ),
    Option("images", str, "PATH", "A folder, glob, list file or data set YAML."),
    Option("inputs", str, "PATH", "Another name for --images."),
    Option("limit", int, "N", "Use only the first N images by name."),
    Option("imgsz", str, "SIZE", "Input size, as 640 or HEIGHTxWIDTH. Default: the model's."),
    Option("input_shapes", str, "LIST", "Shapes of generated inputs, as x:1x3x224x224,ids:1x128."),
    Option("input_ranges", str, "LIST", "Value ranges of generated inputs, as x:0..255,ids:0..999."),
    Option("tokenizer", str, "NAME", "The Hugging Face tokenizer for lines of text. Default: the reference's."),
    Option("metric", str, "NAME", "labels, embeddings, next-token, outputs or module:function. Default: by the model."),
    Option("labels", str, "PATH", "COCO JSON, a data set YAML, or a folder of YOLO labels, masks or classes."),
    Option("calibration", str, "PATH", "Images to calibrate on, or a TensorRT calibration cache."),
    Option("backend", str, "LIST", "Comma list of torch, onnxruntime, tensorrt, cuda. Default: all that can run."),
    Option("precision", str, "LIST", "Comma list of fp32, tf32, fp16, bf16, int8, fp8."),
    Option("calibrator", str, "NAME", "minmax (the default), entropy or percentile."),
    Option("deployed", str, "PATH", "Check this file or folder of any runtime, in place of what Parity would build."),
    Option("onnx", str, "FILE", "Check this ONNX file."),
    Option("engine", str, "FILE", "Check this TensorRT engine."),
    Option("dumps", str, "FOLDER", "Check the tensors that your own program dumped."),
    Option("out", str, "FOLDER", "Gets index.html, results.json and dumps/. Default: reports/<case>."),
    Option("max_drop", float, "DROP", "What a target may lose of its metric. Default: 0.02, or 0.01 in the gate."),
    Option("no_layers", bool, "", "Compare the outputs only. This is faster, but names no layer."),
    Option("dump_all", bool, "", "Dump every stage of every input, not only what fails and a small sample."),
    Option("dump_layers", bool, "", "Dump every layer of every image, not only the failing layers."),
    Option("trust", bool, "", "Let the checkpoint or engine run code that it carries."),
)

GATE_OPTIONS = (
    Option("baseline", str, "FILE", "Compare the gate's figures with these too. A missing file is an error."),
    Option("update_baseline", bool, "", "Write the baseline, unless the gate fails."),
    Option("cluster", str, "ADDRESS", "Run the inputs on this Dask scheduler's workers."),
)
