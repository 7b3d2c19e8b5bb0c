import numpy as np

from pipeline.graph import ir
from pipeline.graph.ir import Graph, Tensor
from pipeline.graph.runner import GraphRunner, share_compiled_graphs


def test_shared_graphs_keep_their_own_output_names():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((1, 512, 512), np.float32)
    kernel = rng.standard_normal((512, 512), np.float32)
    graph_input = Tensor("input", inputs.shape)
    output = ir.dense(graph_input, kernel, 0, exact=True)  # large enough to be shared

    with share_compiled_graphs():
        for name in ("first", "second"):
            actual = GraphRunner(Graph(graph_input, {name: output})).compute_output(inputs, name)
            np.testing.assert_allclose(actual, inputs @ kernel, atol=1e-3)
