"""Inputs for a model that fits no family: generated, or stored as people have them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from parity.core.errors import InputError
from parity.graph.model import Graph
from parity.graph.signature import graph_signature
from parity.io.generated import generate
from parity.io.signature import ModelInput
from parity.io.tensor_inputs import find_tensors
from parity.models.inputs import input_notes
from tests.edits import saved

TEXT = ModelInput("ids", "int64", (None, None), 50), ModelInput("attention_mask", "int64", (None, None))
FIXED = ModelInput("a", "float32", (1, 4)), ModelInput("b", "int64", (1, 2))
ROWS = [{"a": np.full((1, 4), n, np.float32), "b": np.array([[n, 7]])} for n in range(12)]


def lookup(folder):
    nodes = [helper.make_node("Cast", ["ids"], ["wide"], to=7), helper.make_node("Gather", ["table", "wide"], ["y"])]
    inputs = [helper.make_tensor_value_info(name, 6, ["batch", "length"]) for name in ("ids", "mask")]
    table = numpy_helper.from_array(np.arange(700 * 3, dtype=np.float32).reshape(700, 3), "table")
    graph = helper.make_graph(nodes, "lookup", inputs, [helper.make_tensor_value_info("y", 1, None)], [table])
    return saved(helper.make_model(graph), folder)


def test_a_file_tells_its_table_and_unused_inputs_without_its_weights(tmp_path):
    graph = Graph.load(lookup(tmp_path), with_weights=False)
    assert not graph.weights
    assert graph_signature(graph) == (
        ModelInput("ids", "int32", (None, None), 700),
        ModelInput("mask", "int32", (None, None), None, used=False),
    )


def test_stepping_over_weights_reads_the_same_model(tmp_path):
    path = lookup(tmp_path)
    assert Graph.load(path).digest == Graph(onnx.load(path)).digest
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match="cut short"):
        Graph.load(path)


def test_generated_inputs_are_valid_varied_and_seeded():
    samples = generate(TEXT, 8, None, None)
    rows = [sample.tensors for sample in samples]
    assert samples.generated and samples.key == generate(TEXT, 8, None, None).key
    assert all(row["ids"].shape == row["attention_mask"].shape for row in rows)
    assert min(len({row["ids"].shape[axis] for row in rows}) for axis in (0, 1)) >= 3
    assert max(row["ids"].max() for row in rows) == 49
    assert all(row["attention_mask"][:, 0].all() and not row["attention_mask"][:, -1].any() for row in rows)
    assert "not what quantisation costs" in input_notes(samples, lambda sample: sample.tensors)[0]


def test_a_decoders_cache_starts_empty():
    row = generate((*TEXT, ModelInput("past_key_values.0.key", "float32", (None, 4, None, 8))), 1, None, None)[
        0
    ].tensors
    assert row["past_key_values.0.key"].shape == (len(row["ids"]), 4, 0, 8)


@pytest.mark.parametrize(("shapes", "ranges"), [("ids:3x7", "ids:5..6"), ("ids:[3,7]", "ids:[5,6]")])
def test_shapes_and_ranges_as_options(shapes, ranges):
    row = generate(TEXT, 2, shapes, ranges)[1].tensors
    assert row["ids"].shape == row["attention_mask"].shape == (3, 7) and set(row["ids"].flat) == {5, 6}


@pytest.mark.parametrize(
    ("shapes", "ranges", "message"),
    [
        ("idz:1x7", None, "did you mean 'ids'"),
        ("ids:1x7x2", None, r"ids takes \?x\?, not 1x7x2"),
        ("ids:1by7", None, "is not like x:1x3"),
        ("ids:100000x100000", None, "past the limit"),
        (None, "ids:9..1", "is not like x:0..255"),
        (None, "ids:0..50", "table of 50 rows"),
    ],
)
def test_options_that_cannot_be_meant(shapes, ranges, message):
    with pytest.raises(InputError, match=message):
        generate(TEXT, 2, shapes, ranges)[0]


def stacked(folder, join):
    np.savez(folder / "all.npz", labels=np.arange(12), **{name: join([row[name] for row in ROWS]) for name in "ba"})
    return folder / "all.npz"


def by_polygraphy(folder):
    pytest.importorskip("polygraphy.json").save_json(ROWS, str(folder / "inputs.json"))
    return folder / "inputs.json"


def script(folder):
    lines = ["import itertools, numpy as np", "def load_data():", "    for n in itertools.count():"]
    (folder / "loader.py").write_text("\n".join([*lines, "        yield {'a': np.full((1, 4), n), 'b': [[n, 7]]}"]))
    return folder / "loader.py"


def onnx_test_data(folder):
    for index, row in enumerate(ROWS):
        (own := folder / f"test_data_set_{index}").mkdir()
        for place, array in enumerate(row.values()):
            onnx.save_tensor(numpy_helper.from_array(array), own / f"input_{place}.pb")
    return folder


@pytest.mark.parametrize(
    "write",
    [lambda f: stacked(f, np.concatenate), lambda f: stacked(f, np.stack), by_polygraphy, script, onnx_test_data],
    ids=["along the batch", "on an axis of their own", "Polygraphy's file", "an endless script", "ONNX's test data"],
)
def test_each_way_of_storing_gives_the_same_inputs(write, tmp_path):
    samples = find_tensors(str(write(tmp_path)), FIXED, limit=12)
    assert len(samples) == len(set(map(samples.digest, samples.names))) == 12
    for sample, row in zip(samples, ROWS, strict=True):
        assert [(name, x.dtype, x.tolist()) for name, x in sample.tensors.items()] == [
            (name, x.dtype, x.tolist()) for name, x in row.items()
        ]


def test_a_stacked_array_takes_the_name_of_the_one_input(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(3, 4))
    assert [s.tensors["a"].tolist() for s in find_tensors(str(tmp_path / "x.npy"), FIXED[:1])][2] == [[8, 9, 10, 11]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [[0.0] * 4], "c": [[1, 2]]}, "holds a, c, but the model takes a, b"),
        (ROWS[0] | {"b": [[0.5, 1]]}, "do not fit"),
    ],
)
def test_arrays_that_do_not_fit_the_model(arrays, message, tmp_path):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(InputError, match=message):
        find_tensors(str(tmp_path), FIXED)[0]


def test_a_mask_of_ones_is_said_to_hide_a_fault(tmp_path):
    np.savez(tmp_path / "x.npz", ids=np.arange(8).reshape(2, 4), attention_mask=np.ones((2, 4)))
    (note,) = input_notes(find_tensors(str(tmp_path), TEXT), lambda sample: sample.tensors)
    assert note.startswith("attention_mask is all ones")
