import kernel_host
import pytest

from lowering.ops.library import instruction_sets


@pytest.fixture(
    params=kernel_host.instruction_sets() if kernel_host.COMMAND else instruction_sets()
)
def instruction_set(request, monkeypatch):
    """Sessions made in the test run the kernels of each set that this processor has."""
    monkeypatch.setenv("LOWERING_INSTRUCTION_SET", request.param)
