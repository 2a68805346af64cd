"""LangChain, two published models and one `kapitsa serve`."""

import runpy
import sys

import pytest

from harness.processes import our_server
from support.building import ROOT

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "Xenova/all-MiniLM-L6-v2")
DOCUMENTS = {
    "bakery.txt": "The bakery opens at seven, and sells rye bread.",
    "harbour.md": "The lighthouse at the harbour is painted purple.",
    "station.md": "Trains to the coast leave from platform nine.",
}


@pytest.mark.extended
def test_langchain_finds_the_document_and_answers_from_it(tmp_path, monkeypatch, capsys):
    for name, text in DOCUMENTS.items():
        (tmp_path / name).write_text(text)
    for name, value in {"NO_PROXY": "127.0.0.1", "LANGSMITH_TRACING": "false"}.items():
        monkeypatch.setenv(name, value)
    with our_server(*MODELS, "--name", "chat", "--name", "vectors", "--threads", 1) as server:
        arguments = [tmp_path, "What colour is the lighthouse?", "--passages", 1]
        arguments += ["--url", f"http://127.0.0.1:{server.port}/v1"]
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / "ask_documents.py"), run_name="__main__")
    answer, _, sources = capsys.readouterr().out.rpartition("Sources: ")
    assert ("purple" in answer, sources) == (True, "harbour.md\n")
