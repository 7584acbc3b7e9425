"""What each op's record claims of it, against what its body does."""

import numpy as np
import onnx_ir as ir
import pytest

from lowering.ops.catalog import OPS
from lowering.ops.record import Op, Type
from lowering.ops.traits import Window


@pytest.mark.parametrize("name", OPS)
def test_an_op_s_traits_fit_its_parameters(name):
    op = OPS[name]
    case = op.sample(np.random.default_rng(0))
    types = [Type(ir.DataType.from_numpy(x.dtype), x.shape) for x in case.inputs]
    assert min(op.cost(*types, **case.attributes)) >= 0
    assert all(len(types[place].shape) >= 2 for place in op.places(op.matrices))
    if isinstance(op.reach, Window):
        assert "window" in case.attributes
        assert all(len(types[place].shape) == 3 for place in op.places(op.reach.stored))


def test_an_op_must_state_every_trait():
    op = OPS["SwiGLU"]
    with pytest.raises(TypeError, match="'version', 'reach', 'matrices', and 'cost'"):
        Op(op.body, op.rule, op.sample)
