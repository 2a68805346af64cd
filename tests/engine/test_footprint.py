"""What generating leaves in the process and on the disk."""

import gc
import subprocess
import sys
import weakref

import numpy as np

from kapitsa._base.home import home as kapitsa_home
from support.llms import PROMPT, engine_of, load


def test_neither_torch_nor_transformers_is_imported(tiny, home):
    code = (
        "import sys, kapitsa; llm = kapitsa.load(sys.argv[1], threads=1);"
        "llm.generate([{'role': 'user', 'content': 'hi'}], max_tokens=4);"
        "print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny], text=True) == "[]\n"


def test_a_dropped_model_is_freed_at_once(tiny):
    llm = load(tiny, ["context", tiny])
    llm.generate_batch([PROMPT, PROMPT[1:]], max_tokens=40, ignore_eos=True)
    held = [weakref.ref(engine_of(llm)), weakref.ref(llm._runtime.model)]
    gc.disable()
    try:
        del llm
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


def test_many_prompts_leave_no_memory_in_use(tiny):
    llm = load(tiny, "context", max_context=256)
    for n in range(200):
        llm.generate([n + 2] * (n + 1), max_tokens=4, rows=8)
        assert engine_of(llm).kv_blocks_in_use == 0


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
