"""Rotated and calibrated matrices: true ones keep their bounds, and damaged ones do not."""

import json

import numpy as np
import pytest
from small_decoder import as_weight

from lowering.quantizer.groups import fit_scales, inverse
from lowering.quantizer.levels import nearest_codes, span_scales
from lowering.tools.verify.stored import Rotated, Stored
from lowering.tools.verify.summary import summary
from lowering.tools.verify.verification import verify
from lowering.tools.verify.weight_errors import check_weight
from lowering.weights.roles import Parameter, Role
from lowering.weights.rotated import LEVELS, SPANS, RotatedLayout, rotate

MATRIX = Parameter("w.weight", (), Role.UP)
ROWS = 192

every_width = pytest.mark.parametrize("bits", LEVELS)
both_ways = pytest.mark.parametrize("calibrated", [False, True], ids=["plain", "calibrated"])

KINDS = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "long tails": lambda random, shape: random.standard_t(1.5, shape),
    "sparse": lambda random, shape: random.integers(-1, 2, shape) * (random.random(shape) < 0.02),
    "one row repeated": lambda random, shape: np.ones(shape) * random.standard_normal(shape[1]),
    "a loud column": lambda random, shape: (
        random.standard_normal(shape) * np.where(np.arange(shape[1]) == 7, 1000, 1)
    ),
    "tiny": lambda random, shape: 1e-33 * random.standard_normal(shape),
    "zeros": lambda random, shape: np.zeros(shape),
}


def inputs(random, width):
    """Draw tokens that seldom take some directions, and never take channel 3."""
    turn = np.linalg.qr(random.standard_normal((width, width)))[0]
    x = random.standard_normal((2 * width, width)) * np.geomspace(1, 0.02, width) @ turn
    x[:, 3] = 0
    return x.astype(np.float32)


def fed_back(values, steps, x, nearest):
    """Round each column with at most a step of the earlier columns' errors added to it."""
    energies = x.T.astype(np.float64) @ x
    energies += 0.01 * energies.diagonal().mean() * np.eye(len(energies))
    factor = np.linalg.cholesky(np.linalg.inv(energies)).T
    held, owed = np.empty_like(values), np.zeros(values.shape)
    for column, limit in enumerate(steps.T):
        wanted = values[:, column] + owed[:, column]
        given = wanted.clip(values[:, column] - limit, values[:, column] + limit)
        held[:, column] = nearest(given.astype(np.float32), column)
        owed -= np.outer(wanted - held[:, column], factor[column] / factor[column, column])
    return held


def plain_steps(values, bits, span):
    peaks = np.abs(values).reshape(len(values), -1, span).max(axis=2)
    return peaks.repeat(span, axis=1) / 2 ** (bits - 1)


def rotated(kind, bits, span, calibrated):
    """Give a source's matrix, its scaled levels and its balance."""
    random = np.random.default_rng([bits, span])
    true = KINDS[kind](random, (ROWS, 2 * span)).astype(np.float32)
    balance = random.choice(np.float32([-2, -1, 1, 0.5]), 2 * span)
    values = rotate(true / balance, span)
    scales = span_scales(values, RotatedLayout(bits, span), "").astype("f").repeat(span, axis=1)

    def nearest(given, column):
        codes = nearest_codes(LEVELS[bits])(given * inverse(scales[:, column]))
        return np.float32(LEVELS[bits])[codes] * scales[:, column]

    if not calibrated:
        return true, nearest(values, slice(None)), balance
    x = rotate(inputs(random, 2 * span) * balance, span)
    return true, fed_back(values, plain_steps(values, bits, span), x, nearest), balance


@np.errstate(all="ignore")
def faults(true, levels, balance, bits, span, calibrated):
    weight = as_weight(rotate(levels, span) * balance)
    stored = Stored(weight, bits, span, rotated=Rotated(as_weight(levels), balance))
    return check_weight(MATRIX, as_weight(true), stored, "int4", calibrated).faults()


@both_ways
@every_width
@pytest.mark.parametrize("kind", KINDS)
def test_a_true_rotated_matrix_passes(kind, bits, calibrated):
    for span in SPANS:
        assert not faults(*rotated(kind, bits, span, calibrated), bits, span, calibrated)


@every_width
def test_errors_may_be_fed_back_only_in_a_calibrated_export(bits):
    assert faults(*rotated("normal", bits, 64, True), bits, 64, calibrated=False)


@both_ways
@every_width
@pytest.mark.parametrize("factor", [0, -1, 2, 0.5, 1e9, np.inf, np.nan])
def test_a_damaged_balance_is_found(factor, bits, calibrated):
    true, levels, balance = rotated("normal", bits, 128, calibrated)
    balance[np.flatnonzero(balance == 1)[5]] *= factor
    assert faults(true, levels, balance, bits, 128, calibrated)


@both_ways
@every_width
@pytest.mark.parametrize("factor", [0, -1, 2, 0.5, np.nan])
def test_a_damaged_scale_is_found_in_a_quiet_row(factor, bits, calibrated):
    true, levels, balance = rotated("normal", bits, 128, calibrated)
    true[41] /= 64
    levels[41] /= 64
    levels[41, 128:] *= factor
    (fault,) = faults(true, levels, balance, bits, 128, calibrated)
    assert "row 41, column" in fault.message


@both_ways
@every_width
def test_a_code_that_is_three_steps_off_is_found(bits, calibrated):
    true, levels, balance = rotated("normal", bits, 128, calibrated)
    values = rotate(true / balance, 128)
    place = 41, np.abs(values[41, :128]).argmin()
    levels[place] = values[place] + 3 * plain_steps(values, bits, 128)[place]
    (fault,) = faults(true, levels, balance, bits, 128, calibrated)
    assert "the rounding error at row 41, columns 0 to 127" in fault.message


@both_ways
@every_width
@pytest.mark.parametrize("wrong", [np.transpose, np.flipud, np.fliplr])
def test_another_arrangement_of_the_matrix_is_found(wrong, bits, calibrated):
    true, levels, balance = rotated("normal", bits, 64, calibrated)
    assert faults(wrong(true[:128]).copy(), levels[:128], balance, bits, 64, calibrated)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("damage", [np.zeros_like, np.negative, np.flip, lambda group: 2 * group])
def test_calibrated_groups_pass_until_one_is_damaged(bits, damage):
    random, half = np.random.default_rng(0), 2 ** (bits - 1)
    true = random.standard_normal((ROWS, 128), np.float32)
    groups = true.reshape(-1, 32).T
    scales = fit_scales(groups, np.ones_like(groups), bits).reshape(ROWS, -1).repeat(32, axis=1)

    def nearest(given, column):
        return np.rint(given / scales[:, column]).clip(-half, half - 1) * scales[:, column]

    def check(calibrated):
        stored = Stored(as_weight(held), bits, span=32)
        return check_weight(MATRIX, as_weight(true), stored, f"int{bits}", calibrated).faults()

    held = fed_back(true, plain_steps(true, bits, 32), inputs(random, 128), nearest)
    assert check(calibrated=False)
    assert not check(calibrated=True)
    held[41, 96:] = damage(held[41, 96:])
    (fault,) = check(calibrated=True)
    assert "row 41, columns 96 to 127" in fault.message


def test_the_manifest_says_whether_weights_may_have_moved(looped, looped_source, forge):
    name = "blocks.1.attention.query.weight"
    true = looped.arrays[name]
    shifts = np.random.default_rng(0).uniform(-1, 1, true.shape).astype(np.float32)
    moved = looped.changed({name: true + shifts * plain_steps(true, 8, 32)})
    out = forge(moved, looped_source, "onnx", "int8")
    assert not verify(out, looped_source, tokens=20, threads=1).passed
    manifest = json.loads((out / "lowering.json").read_text())
    (out / "lowering.json").write_text(json.dumps(manifest | {"calibrated": True}))
    report = verify(out, looped_source, tokens=20, threads=1)
    assert report.passed, summary(report)
