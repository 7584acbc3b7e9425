"""Tests skip where there is no GPU, unless LOWERING_REQUIRE_GPU says that there should be one."""

import os

import pytest


def found(present):
    if not present and os.environ.get("LOWERING_REQUIRE_GPU"):
        pytest.fail("a GPU was asked for, and there is none", pytrace=False)
    return present
