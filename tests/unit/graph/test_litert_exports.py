import io
import json
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from pipeline import UserError
from pipeline.graph import ir
from pipeline.graph.backends.litert import create_interpreter
from pipeline.graph.backends.litert_writer import serialize_litert
from pipeline.graph.ir import DEFAULT_OUTPUT, Graph, Tensor
from pipeline.services.exporting.full_int8 import check_full_int8_support, load_full_int8, serialize_full_int8
from pipeline.services.exporting.litert_metadata import serialize_litert_export

DESCRIPTION = {"task": "single", "classes": ["café", "two\nlines", "c"], "rule": "Answer the likeliest class."}
CHANNEL_COUNT = 32


def build_graph(activation="hard_silu", output_op="softmax"):
    """Return a small classifier in which the ranges of one layer's channels differ by a factor of 30."""
    rng = np.random.default_rng(0)

    def draw_weights(*shape):
        return ir.constant(rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1])))

    pixels = Tensor("input", (1, 8, 8, 3))
    x = ir.pad(ir.affine(pixels, 1 / 64, -2), [(1, 1), (1, 1)])
    x = ir.convolution("conv", x, draw_weights(3, 3, 3, CHANNEL_COUNT), 0.1, (1, 1), "valid", (1, 1), False)
    x = ir.unary(activation, x)
    ranges = ir.constant(np.geomspace(1, 30, CHANNEL_COUNT))
    y = ir.unary("relu", ir.dense(x, draw_weights(CHANNEL_COUNT, CHANNEL_COUNT) * ranges, 0, False))
    x = ir.binary("add", x, ir.dense(y, draw_weights(CHANNEL_COUNT, CHANNEL_COUNT) / ranges[:, None], 0, False))
    mean = ir.reduce("mean", x, [1, 2])
    deviation = ir.reduce("mean", ir.unary("relu", ir.binary("sub", x, mean)), [1, 2])
    embedding = ir.concatenate([ir.reshape(mean, -1), ir.reshape(deviation, -1)], 1)
    logits = ir.dense(embedding, 2 * draw_weights(2 * CHANNEL_COUNT, 3), 0, True)
    return Graph(pixels, {DEFAULT_OUTPUT: ir.unary(output_op, logits) if output_op else logits})


def generate_images(seed, count):
    rng = np.random.default_rng(seed)
    return (rng.integers(0, 200, (count, 1, 1, 3)) + rng.integers(0, 56, (count, 8, 8, 3))).astype(np.uint8)


def compute_max_error(graph, run):
    images = generate_images(1, 20).astype(np.float32)
    expected = create_interpreter(serialize_litert(graph, len(images), False), 1)(images)[DEFAULT_OUTPUT]
    assert np.ptp(expected, axis=0).max() > 0.3
    actual = np.concatenate([run(image[None])[DEFAULT_OUTPUT] for image in images])
    return np.abs(actual - expected).max()


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 0.05)])
def test_export_with_metadata_matches_graph(int8, tolerance):
    graph = build_graph()
    content = serialize_litert_export(graph, DESCRIPTION, int8)
    assert compute_max_error(graph, create_interpreter(content, 1)) < tolerance
    model = schema.ModelT.InitFromPackedBuf(content)
    assert any(tensor.type == schema.TensorType.INT8 for tensor in model.subgraphs[0].tensors) == int8
    assert max(opcode.version for opcode in model.operatorCodes) <= 5
    (entry,) = model.metadata
    assert entry.name == b"TFLITE_METADATA"
    assert model.buffers[entry.buffer].data[4:8].tobytes() == b"M001"
    archive = zipfile.ZipFile(io.BytesIO(content))
    assert archive.read("labels.txt").decode() == "café\ntwo lines\nc\n"
    assert json.loads(archive.read("stagefit.json")) == DESCRIPTION
    assert "thresholds.csv" not in archive.namelist()


def test_multi_label_thresholds_follow_class_order():
    description = DESCRIPTION | {"task": "multi", "thresholds": {"c": 0.75, "café": 0.25, "two\nlines": 0.5}}
    content = serialize_litert_export(build_graph(output_op="sigmoid"), description, False)
    assert zipfile.ZipFile(io.BytesIO(content)).read("thresholds.csv") == b"1,1,0,0.25\n1,1,0,0.5\n1,1,0,0.75"


@pytest.mark.parametrize(("activation", "output_op"), [("hard_silu", "softmax"), ("relu6", "sigmoid")])
def test_full_int8_has_only_integer_tensors_and_matches_graph(activation, output_op, tmp_path):
    graph = build_graph(activation, output_op)
    digest = graph.compute_digest()
    check_full_int8_support(graph, "tiny")
    path = tmp_path / "model.tflite"
    path.write_bytes(serialize_full_int8(graph, DESCRIPTION, [image.copy for image in generate_images(0, 100)]))
    assert graph.compute_digest() == digest
    (subgraph,) = schema.ModelT.InitFromPackedBuf(path.read_bytes()).subgraphs
    types = schema.TensorType
    assert {tensor.type for tensor in subgraph.tensors} == {types.UINT8, types.INT8, types.INT32}
    assert {subgraph.tensors[index].type for index in (*subgraph.inputs, *subgraph.outputs)} == {types.UINT8}
    assert compute_max_error(graph, load_full_int8(path)) < 0.08


@pytest.mark.parametrize(
    ("arguments", "reason"), [({"activation": "gelu"}, "gelu"), ({"output_op": None}, "not class probabilities")]
)
def test_full_int8_refuses_unsupported_model(arguments, reason):
    with pytest.raises(UserError, match=f"this tiny model: .*{reason}"):
        check_full_int8_support(build_graph(**arguments), "tiny")
