"""A token's result is the same to the bit, whether it comes alone or with guesses after it."""

import numpy as np
import pytest
from kernel_host import trials
from one_op import run_op

from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.catalog import OPS
from lowering.ops.record import Case
from lowering.ops.samples import normal

pytestmark = pytest.mark.usefixtures("instruction_set")

TOKEN_WISE = [
    "GatedResidual",
    "LoopGate",
    *(name for name, op in OPS.items() if op.matrices and op.kernels and "Embed" not in name),
    "RMSNorm",
    "Rotary",
    "SwiGLU",
]


@pytest.mark.parametrize("name", TOKEN_WISE)
def test_a_token_does_not_depend_on_how_many_others_share_its_step(name):
    for seed in range(trials(8)):
        random = np.random.default_rng(seed)
        case, count = OPS[name].sample(random), random.integers(2, 18)
        inputs = [
            normal(random, 1, count, a.shape[2]) if a.shape[:-1] == case.inputs[0].shape[:2] else a
            for a in case.inputs
        ]
        together = np.dstack(run_op(OPS[name], Case(inputs, case.attributes), kernels=True))
        for token in (0, count - 1):
            own = [a[:, [token]] if a.shape[:-1] == (1, count) else a for a in inputs]
            alone = np.dstack(run_op(OPS[name], Case(own, case.attributes), kernels=True))
            np.testing.assert_array_equal(alone, together[:, [token]], err_msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_attention_gives_the_bits_of_single_steps_at_any_head_width(dtype):
    random = np.random.default_rng(0)
    for width in [10, 20, 64, 100, *random.integers(1, 140, trials(16))]:
        heads, group, count = random.integers(1, 3), random.integers(1, 8), random.integers(2, 18)
        past, window = random.integers(300), int(random.choice([0, 0, 5, 140]))
        query = normal(random, 1, count, heads * group * width)
        new = [query, *normal(random, 2, 1, count, heads * width)]
        cache = normal(random, 2, 1, heads, window + 16 if window else 320, width).astype(dtype)

        def step(tokens, cache, new=new, past=past, window=window):
            mask = np.ones((1, past + tokens.stop), np.int64)
            case = Case([*(x[:, tokens] for x in new), *cache, mask], {"window": window})
            return run_op(CACHED_ATTENTION, case, kernels=True)

        together, *_ = step(slice(0, count), cache)
        for token in range(count):
            alone, *cache = step(slice(token, token + 1), cache)
            np.testing.assert_array_equal(alone, together[:, [token]], err_msg=f"width {width}")
