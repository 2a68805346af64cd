"""The operation suite of tests/cpp on the CPU and on emulated Metal, and the host's own tests."""

import pytest


@pytest.mark.parametrize(
    "settings", [{}, {"reversed": 1, "eager": 1}], ids=["forward-and-late", "reversed-and-eager"]
)
def test_the_suite_passes(emulation, settings):
    emulation.check(**settings)
