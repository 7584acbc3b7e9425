"""The passes that rewrite a rotary table take a model whose blocks do not all share one."""

from dataclasses import dataclass, replace

import pytest
from models import DENSE, RUNTIMES
from readers.running import largest_error
from uncached import IDS, plain_logits

import lowering
from lowering.model.spec import Spec
from lowering.readers.family import all_families


@dataclass(frozen=True, kw_only=True)
class TwoThetas(Spec):
    def attention(self, block):
        plain = super().attention(block)
        return replace(plain, rope=replace(plain.rope, theta=10.0)) if block else plain


@pytest.mark.parametrize("head_width", [16, 24], ids=["joined", "padded"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_block_keeps_its_own_angles(runtime, head_width, tmp_path, monkeypatch):
    monkeypatch.setitem(all_families(), "llama", replace(all_families()["llama"], spec=TwoThetas))
    spec = TwoThetas(**vars(DENSE) | {"head_width": head_width})
    target, open_folder = RUNTIMES[runtime]
    session = open_folder(lowering.export(spec, tmp_path / "out", target, random_weights=0))
    assert largest_error(session, plain_logits(spec)[:24], IDS[:24]) < 1e-3
