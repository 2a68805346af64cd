"""The C interface, and the C++ one beneath it, called as a host in another language would."""

import ctypes
import json
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p, sizeof
from dataclasses import dataclass

import pytest
import tokenizers
import torch
import transformers

from kapitsa._cli.main import main
from support import c_api, trained
from support.building import SYSTEM_LIBRARIES, run, tool
from support.c_api import ERROR, IDLE, OK
from support.checkpoints import EMBEDDING, IDS, edit_json, edit_tensors, read_tensors
from support.llms import load
from support.memorising import make_memoriser, mixed_text, train_tokenizer
from support.tiny import HYBRID, make_model, save_model


class RefusedError(Exception):
    pass


@dataclass
class Piece:
    reply: int
    tokens: list[int]
    text: bytes
    finish: str | None
    error: str
    drafted: int
    predicted: tuple[int, int]


def strings(items):
    return (c_char_p * len(items))(*map(os.fsencode, items))


class Host:
    def __init__(self, api, path, drafters=(), **options):
        self.api, self.handle = api, c_void_p()
        layout = c_api.KvOptions if "kv" in options else c_api.LoadOptions
        if "device_notes" in options:
            layout = c_api.NotingOptions
        options = layout(
            sizeof(layout), strings(drafters), len(drafters), **{"threads": 1} | options
        )
        self.check(api.kapitsa_open(os.fsencode(path), options, byref(self.handle)))

    def __del__(self):
        self.api.kapitsa_close(self.handle)

    def check(self, status):
        if status == ERROR:
            raise RefusedError(self.api.kapitsa_last_error().decode())
        return status

    def add(self, ids, stop=(), **options):
        layout = c_api.PredictingOptions if "prediction" in options else c_api.ReplyOptions
        if options.keys() & {"cache_salt", "no_prompt_cache"}:
            layout = c_api.SaltedOptions
        size, reply = sizeof(layout), c_int64()
        options = layout(size, stop=strings(stop), stop_count=len(stop), **options)
        prompt = (c_int32 * len(ids))(*ids)
        self.check(self.api.kapitsa_add(self.handle, prompt, len(ids), options, byref(reply)))
        return reply.value

    def pieces(self):
        pointer = POINTER(c_api.Chunk)()
        while self.check(self.api.kapitsa_step(self.handle, byref(pointer))) != IDLE:
            if pointer:
                chunk = ctypes.cast(pointer, POINTER(c_api.PredictingChunk)).contents
                yield Piece(
                    chunk.reply,
                    chunk.tokens[: chunk.token_count],
                    ctypes.string_at(chunk.text, chunk.text_size),
                    c_api.FINISHES[chunk.finish],
                    chunk.error.decode(),
                    chunk.drafted,
                    (chunk.accepted_prediction_tokens, chunk.rejected_prediction_tokens),
                )

    def read(self, getter):
        data, size = c_void_p(), c_size_t()
        self.check(getter(self.handle, byref(data), byref(size)))
        return ctypes.string_at(data, size.value)

    def generate(self, ids=IDS, **options):
        self.add(ids, **options)
        return list(self.pieces())


def tokens_of(pieces, reply=None):
    return [token for piece in pieces if reply in (None, piece.reply) for token in piece.tokens]


def converted(folder, *flags):
    path = folder.with_suffix(".kap")
    assert main(["convert", str(folder), str(path), *flags]) == 0
    return path


@pytest.fixture(scope="module")
def api(prefix, tmp_path_factory):
    (archive,) = prefix.rglob("libkapitsa.a")
    shared = tmp_path_factory.mktemp("shared") / "libkapitsa.so"
    entry = "_kapitsa_open" if "-framework" in SYSTEM_LIBRARIES else "kapitsa_open"
    run(tool("c++", "g++"), "-shared", "-u", entry, archive, *SYSTEM_LIBRARIES, "-o", shared)
    return c_api.declare(shared)


@pytest.fixture(scope="module")
def llm(model_file):
    return load(model_file, quantize="auto")


SAMPLED = {"temperature": 1.5, "seed": 2**63 + 5}


@pytest.mark.parametrize(
    "options",
    [
        {},
        SAMPLED,
        SAMPLED | {"top_k": 3},
        SAMPLED | {"top_p": 0.5},
        SAMPLED | {"min_p": 0.4},
        {"top_k": 30, "seed": 1},
        {"top_p": 0.9, "seed": 1},
        {"min_p": 0.01, "seed": 1},
        {"repetition_penalty": 1.7},
        {"presence_penalty": -0.6},
        {"frequency_penalty": -0.6},
    ],
)
def test_each_option_means_what_it_does_in_python(api, model_file, llm, options):
    options = options | {"max_tokens": 48, "ignore_eos": True}
    pieces, expected = Host(api, model_file).generate(**options), llm.generate(IDS, **options)
    assert tokens_of(pieces) == expected.tokens
    assert b"".join(piece.text for piece in pieces).decode(errors="replace") == expected.text
    assert [piece.finish for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_no_chunk_but_the_last_ends_inside_a_character(api, model_file, llm):
    options = SAMPLED | {"max_tokens": 600, "ignore_eos": True}
    pieces = Host(api, model_file).generate(no_speculation=True, **options)
    text = llm.generate(IDS, **options).text
    assert any(char > "\x7f" and char != "\ufffd" for char in text)
    assert "".join(piece.text.decode(errors="replace") for piece in pieces) == text


def test_a_host_gets_all_that_it_needs_to_make_a_prompt(api, model_file, llm):
    host, messages = Host(api, model_file), [{"role": "user", "content": "naïve trees"}]
    definition = zlib.decompress(host.read(api.kapitsa_tokenizer_zlib)).decode()
    settings = json.loads(host.read(api.kapitsa_settings_json))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(definition),
        chat_template=settings["chat_template"],
        **settings["special_tokens"],
    )
    ids = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids == llm.tokenize(messages)
    assert settings["defaults"] == {}
    with pytest.raises(RefusedError, match="data must not be NULL"):
        host.check(api.kapitsa_settings_json(host.handle, None, None))


def test_a_model_without_a_tokenizer_hands_out_none(api, tmp_path):
    host = Host(api, converted(save_model(tmp_path / "bare", tokenizer=False)))
    assert host.read(api.kapitsa_tokenizer_zlib) == b""
    assert json.loads(host.read(api.kapitsa_settings_json))["chat_template"] is None


def test_a_stop_string_ends_a_reply(api, model_file, llm):
    stop = next(c for c in llm.generate(IDS, max_tokens=48).text[8:] if c.isascii() and c.isalpha())
    pieces = Host(api, model_file).generate(stop=["never said", stop])
    assert (tokens_of(pieces), pieces[-1].finish) == (llm.generate(IDS, stop=stop).tokens, "stop")


def test_the_models_end_tokens_end_a_reply_without_python(api, folder, llm):
    whole = llm.generate(IDS, max_tokens=12).tokens
    edit_json(folder / "generation_config.json", eos_token_id=[319, whole[6]])
    host = Host(api, converted(folder))
    pieces = host.generate()
    assert (tokens_of(pieces), pieces[-1].finish) == (whole[: whole.index(whole[6]) + 1], "stop")
    assert tokens_of(host.generate(max_tokens=12, ignore_eos=True)) == whole


@pytest.mark.parametrize("kind", ["model", *trained.KINDS])
def test_a_converted_drafter_drafts_and_changes_nothing(api, tiny, model_file, llm, tmp_path, kind):
    drafter = model_file
    if kind != "model":
        drafter = converted(trained.save_drafter(tmp_path / kind, tiny, kind))
    host = Host(api, model_file, [drafter], no_context_drafter=True)
    pieces = host.generate(max_tokens=24, rows=6)
    assert tokens_of(pieces) == llm.generate(IDS, max_tokens=24).tokens
    assert pieces[-1].drafted > 0
    assert host.generate(max_tokens=24, no_speculation=True)[-1].drafted == 0


def test_an_mtp_head_drafts_unless_it_is_turned_off(api, tmp_path):
    path = converted(trained.add_mtp_head(save_model(tmp_path / "model", make_model(HYBRID))))
    pieces = Host(api, path, no_context_drafter=True).generate(max_tokens=16, rows=4)
    assert tokens_of(pieces) == load(path, quantize="auto").generate(IDS, max_tokens=16).tokens
    assert pieces[-1].drafted > 0
    with pytest.raises(RefusedError, match="there is no drafter"):
        Host(api, path, no_context_drafter=True, no_mtp_head=True).add(IDS, rows=4)


def test_replies_share_passes_and_a_cancelled_one_gives_no_more(api, model_file, llm):
    host = Host(api, model_file, cache_bytes=1 << 20)
    kept, dropped = (host.add(ids, max_tokens=40, no_speculation=True) for ids in (IDS, IDS[:9]))
    pieces, cut = [], None
    for piece in host.pieces():
        pieces.append(piece)
        if cut is None and piece.reply == kept and tokens_of(pieces, dropped):
            cut = len(pieces)  # the other's chunk from this pass is waiting
            assert api.kapitsa_cancel(host.handle, dropped) == OK
    assert tokens_of(pieces, kept) == llm.generate(IDS, max_tokens=40).tokens
    assert cut is not None
    assert tokens_of(pieces[cut:], dropped) == []
    assert api.kapitsa_cancel(host.handle, dropped) == OK


def test_a_reply_that_fails_says_why_and_harms_no_other(api, folder):
    table = read_tensors(folder / "model.safetensors")[EMBEDDING]
    table[0] = 0
    # Token 0 gives logits of 0, and so itself again. Every other token overflows them.
    edit_tensors(folder, {EMBEDDING: table, "model.norm.weight": torch.full((64,), 3e38)})
    host = Host(api, converted(folder, "--quantize=none"))
    good, bad = host.add([0], max_tokens=8), host.add(IDS)
    pieces = list(host.pieces())
    (failure,) = [piece for piece in pieces if piece.reply == bad]
    assert (failure.finish, "not finite" in failure.error) == ("failed", True)
    assert tokens_of(pieces, good) == [0] * 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"drafters": ["missing.kap"]}, "missing.kap cannot draft: cannot open"),
        ({"device": b"abacus"}, "not 'abacus'"),
        ({"threads": -1}, "threads must be"),
        ({"max_context": 10**6}, "max_context must be"),
    ],
)
def test_bad_load_options_are_named(api, model_file, options, cause):
    with pytest.raises(RefusedError, match=cause):
        Host(api, model_file, **options)


def test_a_bad_request_is_named_and_changes_nothing(api, model_file):
    host = Host(api, model_file, max_context=30)
    for ids, options, cause in [
        ([], {}, "empty"),
        ([-1], {}, "out of range"),
        ([1] * 30, {}, "too long"),
        (IDS, {"max_tokens": -1}, "max_tokens"),
        (IDS, {"temperature": float("nan")}, "temperature"),
        (IDS, {"rows": 65}, "rows"),
        (IDS, {"stop": [""]}, "stop string"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            host.add(ids, **options)
    assert len(tokens_of(host.generate())) == 30 - len(IDS)


def test_a_prediction_and_a_model_of_another_vocabulary_draft_for_a_host(api, tmp_path):
    text, files = " the larger model keeps 2024 guesses.\n\n日本語 🌲 (f) it's right", []
    for kind in ("lone digits", "gpt4"):
        tokenizer = train_tokenizer(kind, [mixed_text(random.Random(0), 2000)], 480)
        prompt, reply = tokenizer.encode("One pass"), tokenizer.encode(text)
        model = make_memoriser(prompt + reply, len(tokenizer))
        folder = save_model(tmp_path / kind, model, tokenizer=tokenizer)
        files.append(converted(folder, "--quantize", "none"))
    draft, target = files

    def recite(drafters=(), **options):
        host = Host(api, target, drafters, no_context_drafter=True)
        pieces = host.generate(prompt, max_tokens=len(reply), rows=8, **options)
        assert tokens_of(pieces) == reply
        assert len(pieces) < len(reply) / 3
        return pieces[-1].predicted

    assert recite([draft]) == (0, 0)
    surplus = len(tokenizer.encode(" and more"))
    assert recite(prediction=f"{text} and more".encode()) == (len(reply), surplus)
    with pytest.raises(RefusedError, match="the prediction is too long"):
        recite(prediction=b"\xff " * 10**6)


def test_only_replies_with_one_salt_draft_from_each_other(api, model_file):
    host = Host(api, model_file)

    def rounds(**options):
        return len(host.generate(max_tokens=30, ignore_eos=True, rows=8, **options))

    first = rounds(cache_salt=b"a")
    assert rounds(cache_salt=b"b") >= first - 2 > 1.5 * rounds(cache_salt=b"a")
    assert rounds(cache_salt=b"a", no_prompt_cache=True) >= first - 2


@pytest.mark.parametrize("kv", ["auto", "f16", "q8"])
def test_keys_and_values_are_kept_as_in_python(api, model_file, kv):
    host, llm = Host(api, model_file, kv=kv.encode()), load(model_file, quantize="auto", kv=kv)
    assert host.read(api.kapitsa_kv).decode() == llm._runtime.builder.kv == kv.replace("auto", "q8")
    assert tokens_of(host.generate(max_tokens=30)) == llm.generate(IDS, max_tokens=30).tokens
    with pytest.raises(RefusedError, match="kv must be"):
        Host(api, model_file, kv=b"q4")


def test_a_host_learns_its_device_and_why(api, model_file, tmp_path):
    host = Host(api, model_file, device=b"cpu", device_notes=os.fsencode(tmp_path / "notes"))
    backend = load(model_file, quantize="auto", device="cpu", threads=1)._runtime.backend
    assert host.read(api.kapitsa_device).decode() == backend.name
    assert host.read(api.kapitsa_device_reason) == b"it was asked for"
    assert not (tmp_path / "notes").exists()


def test_null_pointers_and_unsized_options_are_errors(api, model_file):
    host, path, handle = Host(api, model_file), os.fsencode(model_file), c_void_p(1)
    no_stops = c_api.ReplyOptions(sizeof(c_api.ReplyOptions), stop_count=1)
    for call, cause in [
        (lambda: api.kapitsa_open(None, None, byref(handle)), "path"),
        (lambda: api.kapitsa_open(path, None, None), "llm"),
        (lambda: api.kapitsa_open(path, c_api.LoadOptions(), byref(handle)), "options.size"),
        (lambda: api.kapitsa_add(None, c_int32(), 1, None, None), "llm"),
        (lambda: api.kapitsa_add(host.handle, None, 1, None, None), "prompt"),
        (lambda: api.kapitsa_add(host.handle, c_int32(), 1, no_stops, None), "stop"),
        (lambda: api.kapitsa_step(host.handle, None), "chunk"),
        (lambda: api.kapitsa_cancel(None, 0), "llm"),
    ]:
        assert call() == ERROR
        assert api.kapitsa_last_error().decode().startswith(cause)
    assert handle.value is None
    api.kapitsa_close(None)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(api.kapitsa_last_error).result() == b""
