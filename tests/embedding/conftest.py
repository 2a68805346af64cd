import pytest

from kapitsa._cli.main import main
from support.building import build, run, tool


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where the library is after `cmake --install`, and a move."""
    folder = tmp_path_factory.mktemp("installed")
    run(tool("cmake", "cmake"), "--install", build("native"), "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="session")
def model_file(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "модель.kap"
    assert main(["convert", str(tiny), str(path)]) == 0
    return path
