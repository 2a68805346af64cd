"""What generating leaves in the process and on the disk."""

import subprocess
import sys

import numpy as np

from kapitsa._home import home as kapitsa_home
from support.drafters import load


def test_neither_torch_nor_transformers_is_imported(tiny, home):
    code = (
        "import sys, kapitsa; llm = kapitsa.load(sys.argv[1], threads=1);"
        "llm.generate([{'role': 'user', 'content': 'hi'}], max_tokens=4);"
        "print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny], text=True) == "[]\n"


def test_the_users_text_is_never_written(tiny, home):
    llm, secret = load(tiny, "context"), "my password is xyzzy-plugh"
    reply = llm.generate(secret, max_tokens=40, rows=8, ignore_eos=True)
    assert list(home.glob("budgets/*"))
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"xyzzy" not in stored
    for tokens in (llm.tokenize(secret), reply.tokens):
        for dtype in (np.int16, np.int32, np.int64):
            assert np.array(tokens[:6], dtype).tobytes() not in stored


def test_a_home_under_an_unknown_user_is_an_ordinary_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KAPITSA_HOME", "~nobody-of-this-name/cache")
    assert kapitsa_home() == tmp_path / "~nobody-of-this-name/cache"
