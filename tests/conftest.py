import functools
import os
import shutil

import hypothesis
import pytest

pytest.register_assert_rewrite("support")  # so that the helpers' failures show their values

if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch's threads spin while another worker has the core
    os.environ.setdefault("OMP_NUM_THREADS", "1")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile(
    "endless", max_examples=10**9, derandomize=False, deadline=None, database=None, print_blob=True
)
hypothesis.settings.load_profile("seeded")


_EXTENDED_FOLDERS = ("metal", "packaging", "sanitizers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, so one process runs them. Metal's share compiled shaders."""
    for item in items:
        folder = item.path.parent.name
        if folder in _EXTENDED_FOLDERS or "browser" in item.fixturenames:
            item.add_marker("extended")
        item.add_marker(pytest.mark.xdist_group(folder if folder == "metal" else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    """Tests never see the user's converted models or learned budgets."""
    path = tmp_path_factory.mktemp("home")
    os.environ["KAPITSA_HOME"] = str(path)
    os.environ.pop("KAPITSA_ISA", None)
    return path


@pytest.fixture(autouse=True)
def _forget_budgets(_private_home):
    """A budget learns from the real clock, so it must not shape the trees of a later test."""
    yield
    shutil.rmtree(_private_home / "budgets", ignore_errors=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty KAPITSA_HOME for one test."""
    monkeypatch.setenv("KAPITSA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama with a tokenizer. No test may change it."""
    from support.tiny import save_model  # torch takes seconds to import

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Gives the folder of a tiny random BERT, for "embed" or "rerank". No test may change it."""
    from support.encoders import save_encoder

    return functools.cache(lambda task: save_encoder(tmp_path_factory.mktemp(task), task))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from support.browser import Browser

    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny model, to change."""
    return shutil.copytree(tiny, tmp_path / "model")
