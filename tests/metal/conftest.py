import pytest

from support.emulation import Emulation


@pytest.fixture(scope="session")
def emulation():
    return Emulation.build()
