"""Each kernel against its op's body."""

import functools
import inspect

import numpy as np
import pytest
from kernel_host import trials
from one_op import damaged, output_types, run_op, types_of

from lowering.ops.catalog import OPS
from lowering.ops.library import instruction_sets
from lowering.ops.record import Case

WITH_KERNELS = [name for name, op in OPS.items() if "cpu" in op.kernels]
SEEDS = range(trials(28))


@functools.cache
def sample(name, seed):
    case = OPS[name].sample(np.random.default_rng(seed))
    return case, run_op(OPS[name], case, kernels=False)


def tolerance(name, case, wanted):
    """Long inputs may go through 16-bit integers, with errors near 2e-4 of an output's size."""
    tokens = np.prod(case.inputs[0].shape[:2])
    if OPS[name].matrices and "Embedding" not in name:
        panels = case.inputs[OPS[name].places(OPS[name].matrices)[0]]
        gain = 4 if "GateUp" in name else 1  # each factor multiplies the other's error
        if panels.itemsize == 2 and tokens >= 24:
            return 1.5e-3 * gain
        if name.startswith("Quantized") and case.attributes["bits"] > 4 and tokens >= 96:
            return 1.5e-3 * gain * wanted.std(axis=(0, 1)).max()
    if "Attention" in name and cache_of(case).itemsize <= 2 and most_queries(name, case) > 17:
        return 1.5e-3
    return 2e-5


def cache_of(case):
    return next(array for array in case.inputs if array.ndim == 4)


def tables_of(name, case):
    """Those of the inputs that say how packed sequences share out the tokens."""
    names = inspect.signature(OPS[name].body).parameters
    return [array for n, array in zip(names, case.inputs, strict=False) if "sequences" in n]


def most_queries(name, case):
    tables = tables_of(name, case)
    return tables[0][:, 0].max() if tables and tables[0].size else case.inputs[0].shape[1]


def test_the_library_was_built_for_this_processor():
    assert instruction_sets()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_a_kernel_agrees_with_its_body(name):
    for seed in SEEDS:
        case, expected = sample(name, seed)
        for got, wanted in zip(run_op(OPS[name], case, kernels=True), expected, strict=True):
            np.testing.assert_allclose(
                got, wanted, rtol=2e-5, atol=tolerance(name, case, wanted), err_msg=f"seed {seed}"
            )


@pytest.mark.parametrize("name", OPS)
def test_a_shape_rule_gives_the_types_that_the_body_does(name):
    for seed in range(5):
        case, outputs = sample(name, seed)
        for ruled, real in zip(output_types(OPS[name], case), types_of(outputs), strict=True):
            assert ruled.dtype == real.dtype
            sizes = zip(ruled.shape, real.shape, strict=True)
            assert all(isinstance(size, str) or size == actual for size, actual in sizes)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_a_kernel_refuses_shapes_that_do_not_fit_and_never_crashes(name):
    errors = []
    for seed in SEEDS:
        case, expected = sample(name, seed)
        broken = damaged(case, np.random.default_rng(seed))
        try:
            run_op(OPS[name], broken, True, [t.dtype for t in types_of(expected)])
        except Exception as error:
            errors.append(str(error))
    assert len(errors) > len(SEEDS) / 4
    assert all("expected" in error and "shapes are" in error for error in errors)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", [name for name in WITH_KERNELS if "Embedding" not in name])
def test_a_kernel_takes_no_tokens_at_all(name):
    case, expected = sample(name, 3)
    rows = case.inputs[0].shape[:2]
    per_token = [a.ndim == 3 and a.dtype == np.float32 and a.shape[:2] == rows for a in case.inputs]
    if name.startswith("Cached"):
        per_token[1:3] = True, True
    inputs = [a[:, :0] if cut else a.copy() for a, cut in zip(case.inputs, per_token, strict=True)]
    for table in tables_of(name, Case(inputs)):
        table[:, 0] = 0
    output, *_ = run_op(OPS[name], Case(inputs, case.attributes), kernels=True)
    assert output.shape == (rows[0], 0, expected[0].shape[2])
