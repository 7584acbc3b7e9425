import dataclasses

import numpy as np
import pytest
from models import DENSE, LOOPED, WINDOWED

import lowering
from lowering.ops.library import instruction_sets
from lowering.passes.rounding.pad_rotary_table import pad_rotary_table


@pytest.mark.parametrize("head_width", [16, 64, 80, 128])
def test_a_head_whose_angles_fill_whole_vectors_keeps_its_table(head_width):
    model = lowering.build(dataclasses.replace(DENSE, head_width=head_width))
    nodes = list(model.graph)
    pad_rotary_table(model)
    assert list(model.graph) == nodes


@pytest.mark.parametrize("head_width", [2, 6, 10, 20, 26, 36, 40, 70, 100])
def test_guesses_give_the_bits_of_single_steps_at_any_width(head_width, tmp_path, monkeypatch):
    random = np.random.default_rng(head_width)
    spec = dataclasses.replace(
        [DENSE, WINDOWED, LOOPED][head_width % 3],
        head_width=head_width,
        model_width=int(random.choice([50, 64, 77])),
        feed_forward_width=int(random.choice([33, 96])),
        rope_theta=10.0,  # the last pairs must turn fast for their rounding to show
    )
    precision = str(random.choice(["fp32", "bf16", "int8", "int4"]))
    out = lowering.export(spec, tmp_path / "out", "cpu", precision, random_weights=0)
    for name in instruction_sets():
        monkeypatch.setenv("LOWERING_INSTRUCTION_SET", name)
        session = lowering.Session(out, threads=1)
        together, singly = session.sequence(), session.sequence()
        for count in range(1, 18):
            ids = random.integers(97, size=count)
            np.testing.assert_array_equal(together.score(ids), [singly.feed([i]) for i in ids])
