import pytest

from kapitsa._cli.main import main
from support.building import ROOT, cmake_build, native_build, run, tool


@pytest.fixture(scope="session", params=["pip", pytest.param("cmake", marks=pytest.mark.extended)])
def prefix(request, tmp_path_factory):
    """Where the library is after an install, and a move. pip's layout has a folder more."""
    folder, by_pip = tmp_path_factory.mktemp("installed"), request.param == "pip"
    built = native_build() if by_pip else cmake_build(ROOT, "library", "-DKAPITSA_WERROR=ON")
    run(tool("cmake", "cmake"), "--install", built, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here") / ("kapitsa" if by_pip else "")


@pytest.fixture(scope="session")
def model_file(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "модель.kap"
    assert main(["convert", str(tiny), str(path)]) == 0
    return path
