"""Kapitsa with other people's programs. Each file has a make target, and CI runs none."""

import socket
import subprocess

import pytest

from support.building import not_tested


@pytest.fixture(scope="session")
def loopback_only():
    """For programs that would otherwise reach out to the network."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        not_tested("this needs a network namespace with only loopback, as its make target gives")


@pytest.fixture
def run_client(tmp_path, loopback_only):
    """Runs a command in an empty folder, with an empty home and only the variables given."""
    (home := tmp_path / "home").mkdir()
    (work := tmp_path / "work").mkdir()

    def run(*command, **variables):
        usual = {"HOME": str(home), "PATH": "/usr/local/bin:/usr/bin:/bin", "DO_NOT_TRACK": "1"}
        done = subprocess.run(
            command,
            cwd=work,
            env=usual | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done.stdout

    run.folder = work
    return run
