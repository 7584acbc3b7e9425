import pytest

import lowering
from lowering.ops.traits import Cost, total
from lowering.targets import TARGETS
from lowering.tools.viewer.cost import costs
from lowering.tools.viewer.snapshot import Node, Tensor
from lowering.tools.viewer.structure import weights_of
from lowering.tools.viewer.viewed_model import open_viewed_model

WIDTH, KEYS, HIDDEN, VOCABULARY, BLOCKS, WINDOW = 64, 32, 96, 50, 3, 8
MATRICES = 2 * BLOCKS * WIDTH * (2 * WIDTH + 2 * KEYS + 3 * HIDDEN) + VOCABULARY * WIDTH
PRODUCTS = ("Linear", "Gemm", "FusedMatMul", "MatMulNBits")  # a plain MatMul is attention's


# What a fused node does beside its products: a norm, a norm and SwiGLU, or a sum.
BESIDE = {"QueryKeyValue": 4 * WIDTH, "GateUp": 4 * WIDTH + 3 * HIDDEN, "Residual": WIDTH}
FUSED = {kind + name: cost for kind in ("Panel", "Rotated") for name, cost in BESIDE.items()}


def product_operations(step):
    pairs = zip(step.nodes, costs(step.nodes), strict=True)
    products = [pair for pair in pairs if pair[0].op.endswith((*PRODUCTS, *FUSED))]
    return sum(cost.fixed - FUSED.get(node.op, 0) for node, cost in products)


@pytest.mark.parametrize("precision", ["keep", "int8"])
@pytest.mark.parametrize("target", TARGETS)
def test_every_step_counts_two_operations_for_each_weight_in_each_loop(config, target, precision):
    steps = open_viewed_model(config(), target, precision).steps
    assert {product_operations(step) for step in steps} == {2 * MATRICES}


@pytest.mark.parametrize("target", TARGETS)
def test_an_export_counts_the_same_products(config, tmp_path, target):
    folder = lowering.export(config(), tmp_path / "export", target, random_weights=0)
    assert product_operations(open_viewed_model(str(folder)).steps[-1]) == 2 * MATRICES


@pytest.mark.parametrize("precision", ["keep", "int4"])
def test_fusing_products_changes_neither_the_cost_nor_the_weights(config, precision):
    steps = {step.name: step for step in open_viewed_model(config(), "cpu", precision).steps}
    before, after = steps["pack_panels"].nodes, steps["fuse_residuals"].nodes
    assert len({node.op for node in after} & FUSED.keys()) == 3
    assert total(costs(after)) == total(costs(before))
    assert set(weights_of(after)) == set(weights_of(before))


def test_attention_grows_with_the_context_unless_it_has_a_window(config):
    attentions = [node for node in open_viewed_model(config()).steps[-1].nodes if node.is_attention]
    assert total(costs(attentions)) == Cost(BLOCKS * 4 * WIDTH * WINDOW, 2 * BLOCKS * 4 * WIDTH)


def test_an_unknown_op_is_counted_only_if_it_reads_a_matrix():
    x, y = (Tensor(f"x{n}", "computed", "float32", ("batch", "tokens", n), 0) for n in (8, 5))
    codes = Tensor("layer.weight", "weight", "uint8", (5, 4), 20)
    nodes = [Node("n", "Novel", "other", None, inputs, (y,), ()) for inputs in ((x, codes), (x,))]
    assert costs(nodes) == [Cost(2 * 5 * 8), None]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loop_window_size": 256},
        {"model_type": "llama", "loop_num": 1, "loop_window_size": None},
    ],
    ids=["looped", "a window as long as the context", "dense"],
)
def test_cuda_blocks_cost_what_the_cpu_targets_do(config, tmp_path, changes):
    def blocks(step):
        pairs = zip(step.nodes, costs(step.nodes), strict=True)
        return total(cost for node, cost in pairs if node.place or "Norm" in node.op)

    source = config(**changes)
    folder = lowering.export(source, tmp_path / "export", "cuda", random_weights=0)
    *_, replayed, written = open_viewed_model(str(folder)).steps
    assert blocks(replayed) == blocks(written) == blocks(open_viewed_model(source).steps[-1])
