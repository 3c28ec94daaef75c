"""Run in a process of its own, with one version's bindings: builds and loads an engine, and prints what was asked.

The builder and the engine are mocks that have only the attributes of the real classes. Enums, flags, base classes and
Polygraphy are real.
"""

import json
from unittest import mock

import numpy as np
import onnx
import torch

from parity.backends.tensorrt import build, library, probes, runner
from parity.core.tensors import ShapeRange
from parity.graph.convert import to_float_type
from parity.graph.model import Graph

trt = library.load()
GRAPH = Graph(
    onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17]> g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }')
)
RANGES = {"x": ShapeRange((1, 4), (2, 4), (3, 4))}


def like(kind, **attributes):
    made = mock.MagicMock(spec_set=kind)
    made.configure_mock(**attributes)
    return made


def build_with_mocks(recipe):
    tensor = like(trt.ITensor, name="x", dtype=trt.float32, shape=trt.Dims((-1, 4)), is_shape_tensor=False)
    layer = like(trt.ILayer, num_inputs=1, num_outputs=1)
    layer.get_input.return_value = layer.get_output.return_value = tensor
    network = like(trt.INetworkDefinition, num_inputs=1, num_layers=1)
    network.__getitem__.side_effect = [layer].__getitem__
    network.get_input.return_value, network.get_layer.return_value = tensor, layer
    config, builder, parser = like(trt.IBuilderConfig), like(trt.Builder), like(trt.OnnxParser, num_errors=0)
    builder.create_network.return_value, builder.create_builder_config.return_value = network, config
    builder.create_optimization_profile.return_value = profile = like(trt.IOptimizationProfile)
    profile.get_shape.return_value = [trt.Dims((size, 4)) for size in (1, 2, 3)]
    if hasattr(config, "get_calibration_profile"):
        config.get_calibration_profile.return_value = profile
    builder.build_serialized_network.return_value = b"plan"
    config.get_memory_pool_limit.return_value = 1 << 20

    class Builder(mock.MagicMock):
        def __new__(cls, logger):
            return builder

    from polygraphy.backend.trt import util

    with (
        mock.patch.object(trt, "OnnxParser", return_value=parser),
        mock.patch.object(trt, "Builder", Builder),
        mock.patch.object(util, "str_from_config", return_value=""),
        mock.patch.object(util, "str_from_network", return_value=""),
        mock.patch.object(torch, "tensor", lambda array, device: torch.from_numpy(array)),
    ):
        assert recipe.build() == b"plan"
    profile.set_shape.assert_called_with("x", (1, 4), (2, 4), (3, 4))
    bits = builder.create_network.call_args.kwargs["flags"]
    creation = trt.NetworkDefinitionCreationFlag.__members__
    flags = {call.args[0].name: call[0] for call in config.method_calls if call[0] in ("set_flag", "clear_flag")}
    calibrator = getattr(config, "int8_calibrator", None)
    return {
        "strong": "STRONGLY_TYPED" in creation and bool(bits >> int(creation["STRONGLY_TYPED"]) & 1),
        "flags": sorted(name for name, last in flags.items() if last == "set_flag"),
        "pinned": isinstance(getattr(layer, "precision", None), trt.DataType),
        "calibrator": None if isinstance(calibrator, mock.Mock | None) else calibrator.get_algorithm().name,
    }


def load_with_mocks():
    context, inspector, engine = (
        like(trt.IExecutionContext),
        like(trt.EngineInspector),
        like(trt.ICudaEngine, num_io_tensors=2),
    )
    engine.create_execution_context.return_value, engine.create_engine_inspector.return_value = context, inspector
    engine.get_tensor_name.side_effect = "xy".__getitem__
    engine.get_tensor_mode.side_effect = {"x": trt.TensorIOMode.INPUT, "y": trt.TensorIOMode.OUTPUT}.get
    engine.get_tensor_dtype.return_value, engine.get_tensor_format.return_value = trt.float32, trt.TensorFormat.LINEAR
    engine.get_tensor_location.return_value = trt.TensorLocation.DEVICE
    engine.get_tensor_shape.return_value = trt.Dims((-1, 4))
    engine.get_tensor_profile_shape.return_value = [trt.Dims((size, 4)) for size in (1, 2, 3)]
    context.get_tensor_shape.return_value = trt.Dims((2, 4))
    inspector.get_engine_information.return_value = '{"Layers": ["only"]}'
    runtime = like(trt.Runtime)
    runtime.deserialize_cuda_engine.return_value = engine
    with (
        mock.patch.object(trt, "Runtime", return_value=runtime),
        mock.patch.object(torch, "cuda"),
        mock.patch.object(torch, "empty", lambda shape, dtype, device: torch.zeros(shape)),
        mock.patch.object(runner, "_upload", lambda array, dtype: torch.from_numpy(array)),
    ):
        loaded = runner.Runner(b"plan", trust=True)
        assert loaded.layers and inspector.execution_context is context
        context.set_input_shape.assert_called_once_with("x", (2, 4))
        assert loaded({"x": np.ones((2, 4), np.float32)})["y"].shape == (2, 4) and context.execute_async_v3.called
        if build.has_debug_tensors():
            with mock.patch.object(build.Recipe, "plan"):
                assert isinstance(probes.FusedProbe(build.Recipe(GRAPH), ["y"]).listener, trt.IDebugListener)


def main():
    with library.listening() as log:
        library.logger().log(trt.ILogger.ERROR, "heard")
    assert log.errors == ["heard"]
    recipes = {
        "fp32": build.Recipe(GRAPH, "fp32", RANGES),
        "tf32": build.Recipe(GRAPH, "tf32", RANGES),
        "fp16": build.Recipe(to_float_type(GRAPH, "fp16"), "fp16", RANGES),
    }
    if build.has_builder_flags():
        recipes["flag"] = build.Recipe(GRAPH, "fp16", RANGES)
        feeds = [{"x": np.ones((2, 4), np.float32)}]
        recipes["entropy"] = build.Recipe(GRAPH, "int8", RANGES, calibration=feeds, calibrator="entropy")
    found = {name: build_with_mocks(recipe) for name, recipe in recipes.items()}
    load_with_mocks()
    print(json.dumps({"product": library.product(), "debug": build.has_debug_tensors(), "builds": found}))


if __name__ == "__main__":
    main()
