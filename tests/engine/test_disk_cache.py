"""With cache_dir, a new process takes up what an earlier one had read."""

import os
import random
import resource

import pytest

from kapitsa import KapitsaError, _core
from support.assistant import make_assistant
from support.eagle import eagle_settings, eagle_tensors, save_eagle
from support.llms import first_guesses, load, outcome
from support.tiny import GEMMA4, HYBRID, longrope, make_model, make_tokenizer, save_model
from support.trained import add_mtp_head, save_drafter

OPTIONS = {"max_tokens": 12, "temperature": 0.8, "seed": 3, "ignore_eos": True, "logprobs": 1}
IDS = random.Random(0).choices(range(2, 300), k=1500)
START = IDS[:400]


def cached(folder, store, prompt=START, cache_dir_mb=None, **loading):
    """By a model that has just been loaded."""
    reply = load(folder, cache_dir=store, cache_dir_mb=cache_dir_mb, **loading).generate(
        prompt, **OPTIONS
    )
    assert outcome(reply) == outcome(load(folder, **loading).generate(prompt, **OPTIONS))
    return reply.stats.cached_tokens


def stored(store, pattern="*"):
    return sorted((store / "snapshots").glob(pattern))


def size_of(store):
    return sum(path.stat().st_size for path in stored(store))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "block"),
        ("llama", "text"),
        (HYBRID, "eagle"),
        (GEMMA4, "assistant"),
        (HYBRID, "mtp"),
        (HYBRID, "model"),
        (GEMMA4, "model"),
    ],
)
def test_a_restart_computes_at_most_64_tokens_and_drafts_as_before(tmp_path, family, kind):
    target, other = save_model(tmp_path / "target", make_model(family)), tmp_path / "drafter"
    draft = {
        "block": lambda: save_drafter(other, target),
        "text": lambda: save_model(other, tokenizer=make_tokenizer(["other words, 123"], 270)),
        "eagle": lambda: save_eagle(other, eagle_settings(), eagle_tensors(eagle_settings())),
        "assistant": lambda: save_model(other, make_assistant(make_model(family)), tokenizer=False),
        "mtp": lambda: add_mtp_head(target) and "mtp",
        "model": lambda: save_model(other, make_model(family, seed=1)),
    }[kind]()
    cold, warm = (
        load(target, draft, cache_dir=tmp_path).generate(IDS, rows=5, trace=True, **OPTIONS)
        for _ in range(2)
    )
    assert cold.stats.cached_tokens == 0
    assert warm.stats.cached_tokens >= len(IDS) - 64
    assert (outcome(warm), first_guesses(warm)) == (outcome(cold), first_guesses(cold))


def test_it_is_for_its_owner_alone_and_needs_no_cache_in_memory(tiny, tmp_path):
    assert [cached(tiny, tmp_path, cache_mb=0, threads=n) for n in (1, 2)] == [0, 399]
    assert (tmp_path / "snapshots").stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in stored(tmp_path)} == {0o600}


def test_a_later_turn_adds_only_its_own_blocks_and_any_start_is_served(tiny, tmp_path):
    answer = load(tiny, cache_dir=tmp_path).generate(IDS[:1000], **OPTIONS).tokens
    before = size_of(tmp_path)
    assert cached(tiny, tmp_path, [*IDS[:1000], *answer, *IDS[:64]]) == 1000 + len(answer) - 1
    assert size_of(tmp_path) < 1.2 * before
    assert cached(tiny, tmp_path, [*IDS[:130], 1]) == 130


def test_other_weights_kernels_or_rope_never_use_it(tiny, tmp_path, monkeypatch):
    assert cached(tiny, tmp_path) == 0
    assert cached(tiny, tmp_path, quantize="q8") == 0
    assert cached(save_model(tmp_path / "other", make_model(seed=1)), tmp_path) == 0
    phi = save_model(tmp_path / "phi", make_model("phi3", **longrope(8, original=512)))
    assert [cached(phi, tmp_path, IDS[:n]) for n in (400, 600, 400)] == [0, 0, 399]
    for isa in _core.cpu_isas()[1:2]:
        monkeypatch.setenv("KAPITSA_ISA", isa)
        assert cached(tiny, tmp_path, device="cpu") == 0


@pytest.mark.parametrize("pattern", ["*.block", "*.snapshot"])
@pytest.mark.parametrize("damage", ["torn", "flipped", "missing"])
def test_a_damaged_file_is_never_used_and_is_written_again(tiny, tmp_path, pattern, damage):
    cached(tiny, tmp_path)
    for path in stored(tmp_path, pattern):
        data = bytearray(path.read_bytes())
        data[-9] ^= 1
        path.write_bytes(data[: len(data) // 2] if damage == "torn" else data)
        if damage == "missing":
            path.unlink()
    assert [cached(tiny, tmp_path), cached(tiny, tmp_path)] == [0, 399]


def test_the_least_recently_used_go_beyond_the_cap_and_other_files_stay(tiny, tmp_path):
    """A prompt takes 400 KB."""

    def hit(token):
        return cached(tiny, tmp_path, [token] * 768) > 0

    llm = load(tiny, cache_dir=tmp_path, cache_dir_mb=1, cache_mb=0)
    (notes := tmp_path / "snapshots" / "notes.txt").write_text("")
    hits = [llm.generate([n] * 768, max_tokens=1).stats.cached_tokens > 0 for n in (5, 6, 5, 7)]
    assert hits == [False, False, True, False]
    assert size_of(tmp_path) <= 2**20
    assert [hit(5), hit(7), hit(6)] == [True, True, False]
    assert notes.exists()


def test_what_it_did_not_write_stays_as_it_was(tiny, tmp_path):
    (folder := tmp_path / "snapshots").mkdir()
    folder.chmod(0o755)
    stems = ("backup", "0123456789abcdef", "0123456789abcdef" * 2)
    theirs = [
        folder / f"{stem}.{end}" for stem in stems for end in ("snapshot", "block", "partial")
    ]
    for path in theirs:
        path.write_bytes(b"the only copy" * 20_000)
    assert [cached(tiny, tmp_path, cache_dir_mb=1) for _ in range(2)] == [0, 399]
    assert {path.read_bytes() for path in theirs} == {b"the only copy" * 20_000}
    assert folder.stat().st_mode & 0o777 == 0o755


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    """The KV blocks fit the limit, and the recurrent state that follows them does not."""
    model = make_model(HYBRID, linear_key_head_dim=128, linear_value_head_dim=128)
    llm = load(save_model(tmp_path / "model", model), cache_dir=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        llm.generate(START, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored(tmp_path) == []
    llm.generate(START, **OPTIONS)
    sizes = [path.stat().st_size for path in stored(tmp_path, "*.block")]
    assert min(sizes) < 100_000 < max(sizes)


def test_the_longest_start_is_found_among_many(tiny, tmp_path):
    chance, earlier = random.Random(1), []
    llm = load(tiny, cache_dir=tmp_path, cache_mb=0)
    for _ in range(60):
        prompt = [t for t in chance.choices((5, 6, 7), k=chance.randint(1, 5)) for _ in range(40)]
        common = max((len(os.path.commonprefix([prompt, old])) for old in earlier), default=0)  # noqa: RUF071
        assert llm.generate(prompt, max_tokens=1).stats.cached_tokens == min(
            common, len(prompt) - 1
        )
        earlier.append(prompt)
    longest = {tuple(a) for a in earlier if not any(b[: len(a)] == a != b for b in earlier)}
    assert len(stored(tmp_path, "*.snapshot")) == len(longest)


def test_bad_settings_are_refused_by_name(tiny, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(KapitsaError, match=r"cannot use .*file.* for cache_dir"):
        load(tiny, cache_dir=tmp_path / "file")
    with pytest.raises(KapitsaError, match="cache_dir_mb does nothing without cache_dir"):
        load(tiny, cache_dir_mb=5)
