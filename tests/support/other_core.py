"""Calls a function in a process whose kapitsa has another build of _core.

Run as a script, this is that process.
"""

import importlib.util
import inspect
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path


def call_with_core(folder, environment, function, arguments):
    """The function is a module's own, and `folder` holds _core.so."""
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    with tempfile.NamedTemporaryFile() as answer:
        result = subprocess.run(
            [sys.executable, "-m", __name__, folder, answer.name],
            input=pickle.dumps((inspect.getfile(function), function.__name__, arguments)),
            env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            capture_output=True,
            check=False,
        )
        assert result.returncode == 0, (result.stdout + result.stderr).decode()
        return pickle.load(answer)


def _serve(folder, answer):
    spec = importlib.util.spec_from_file_location("kapitsa._core", Path(folder) / "_core.so")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    file, name, arguments = pickle.load(sys.stdin.buffer)
    Path(answer).write_bytes(pickle.dumps(runpy.run_path(file)[name](*arguments)))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
