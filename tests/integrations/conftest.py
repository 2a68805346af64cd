"""Kapitsa with other people's programs. Each file has a make target, and CI runs none."""

import socket

import pytest

from support.building import not_tested


@pytest.fixture(scope="session")
def loopback_only():
    """For programs that would otherwise reach out to the network."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        not_tested("this needs a network namespace with only loopback, as its make target gives")
