"""The GPU benchmark's work, on the emulated kernels and with a clock that counts nothing."""

import emulation
import pytest
import torch
from torch.nn.attention import SDPBackend

from lowering.tools.benchmarks import gpu, gpu_peers
from lowering.tools.benchmarks.launchers import Launchers


@pytest.fixture
def ours(monkeypatch):
    monkeypatch.setattr(gpu, "capture", lambda calls: [call() for call in calls])
    monkeypatch.setattr(gpu, "seconds", lambda *rivals: [1e-6] * len(rivals))
    monkeypatch.setattr(gpu, "_SWEPT_BYTES", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch.manual_seed(0)
    return Launchers(emulation.library())


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the backends that need a GPU
def test_pytorch_s_compositions_must_give_our_kernel_s_result(ours, monkeypatch):
    read = 2 * 2 * 8 * (100 + 64) * 128 * 2
    assert gpu.decoding(ours, 2, 100, read / 1e-6, "cpu").endswith("| 1.00x | 100% |")
    right = gpu_peers.composed
    monkeypatch.setattr(gpu_peers, "composed", lambda *given: right(*given[:2], given[2] - 1))
    with pytest.raises(AssertionError, match="not close"):
        gpu.decoding(ours, 2, 100, 1, "cpu")


def test_a_peer_must_run_the_kernel_that_it_is_named_for(ours, monkeypatch):
    monkeypatch.setitem(gpu_peers.BACKENDS, "flash", SDPBackend.MATH)
    with pytest.raises(AssertionError, match="by_heads, flash ran on"):
        gpu.decoding(ours, 1, 100, 1, "cpu")


def test_bandwidth_counts_each_byte_that_is_read_or_written_once(ours):
    assert gpu.copy_bandwidth("cpu", size=500) == pytest.approx(1e9)
    gate_bytes = 3 * 40 * (128 + 1) * 2
    assert gpu.gate_and_blend(ours, 3, torch.float16, gate_bytes / 1e-6, "cpu").endswith(
        "| 100% | 298% |"
    )
    assert gpu.prompt(ours, 4, 70, "cpu") == "| 4 | 70 | 1 | 11 |"
