import io
import sys
from dataclasses import dataclass

import pytest

from kapitsa._cli.main import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    def assert_fails_with(self, cause):
        errors = [line for line in self.err.splitlines() if "error" in line]
        assert self.status != 0
        assert errors == self.err.splitlines()[-1:]
        assert cause in errors[0]


@pytest.fixture
def kapitsa_command(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run
