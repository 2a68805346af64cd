"""Choosing a device, the self-test, and failures as a user sees them."""

import contextlib
import gc
import io
import re
import shutil

import pytest

import kapitsa
from kapitsa import KapitsaError, _core
from kapitsa._base.home import home as kapitsa_home
from kapitsa._base.home import self_test_file
from kapitsa._cli.main import main
from support.emulation import counting, value
from support.llms import PROMPT, engine_of, load


def open_automatically(folder):
    """The backend's name, what the user was told, and whether the self-test ran."""
    with contextlib.redirect_stderr(io.StringIO()) as told, counting("ran glu") as counts:
        name = load(folder)._runtime.backend.name
    return name.split("-")[0], told.getvalue(), counts["ran glu"] > 0


def refusal(folder):
    with pytest.raises(KapitsaError) as caught:
        load(folder, device="metal")
    return str(caught.value)


def run_check(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["check", *map(str, arguments)])
    return status, printed.getvalue()


def check_memory(folder):
    load(folder, device="cpu")  # converts it, which also prints
    assert open_automatically(folder) == ("metal", "", True)
    assert open_automatically(folder) == ("metal", "", False)
    [record] = (kapitsa_home() / "devices").iterdir()
    record.write_bytes(b"\xff")
    assert open_automatically(folder) == ("metal", "", True)


def check_passing_trouble(folder):
    value("failing_library").value = 3
    device, told, _ = open_automatically(folder)
    assert device == "cpu"
    assert "Metal cannot compile delta.metal" in told
    assert "unknown type name 'an'" in told

    value("failing_commands").value = 1
    assert "Impacting Interactivity" in refusal(folder)
    assert not (kapitsa_home() / "devices").exists()

    gc.collect()  # the traceback held the backend
    value("no_device").value = 1
    assert open_automatically(folder) == ("cpu", "", False)
    assert refusal(folder) == "device 'metal' is not available: this machine has no Apple GPU"
    assert value("live_objects").value == 0


def check_failures_in_a_reply(folder):
    options = {"max_tokens": 5, "rows": 4, "ignore_eos": True}
    right = load(folder, "context", device="metal").generate(PROMPT * 2, **options).tokens
    for setting, message, places in [
        ("failing_commands", "Impacting Interactivity", (1, 4)),
        ("failing_buffer", "out of memory", (1, 3, 8, 12, 16)),
    ]:
        for place in places:
            llm = load(folder, "context", device="metal")
            value(setting).value = place
            tokens = []
            with pytest.raises(KapitsaError, match=message):  # noqa: PT012
                for chunk in llm.stream(PROMPT * 2, **options):
                    tokens += chunk.tokens
            assert tokens == right[: len(tokens)]
            if setting == "failing_buffer":
                assert llm.generate(PROMPT * 2, **options).tokens == right
            else:
                with pytest.raises(KapitsaError, match="must be loaded again"):
                    llm.generate(PROMPT * 2, **options)
    del llm
    gc.collect()
    assert value("live_objects").value == 0


def check_fallback(folder, reason, draft="none", share=0):
    options = {"max_tokens": 2, "temperature": 0}
    right = load(folder, draft, device="cpu").generate(PROMPT, **options).tokens
    converted = {path: path.stat().st_ino for path in kapitsa_home().rglob("*.kap")}
    assert _core.Device("auto", 1, self_test_file()).refusal is None
    value("working_set").value = share
    with contextlib.redirect_stderr(io.StringIO()) as told:
        llm = load(folder, draft)
    assert llm._runtime.backend.name.startswith("cpu")
    assert re.fullmatch(f"kapitsa: running on the CPU, because .*{reason}.*\n", told.getvalue())
    assert value("live_objects").value == 0
    assert llm.generate(PROMPT, **options).tokens == right
    with pytest.raises(KapitsaError, match=reason):
        load(folder, draft, device="metal")
    assert converted == {path: path.stat().st_ino for path in converted}


def check_fallbacks(tiny, wide_heads, wide_keys):
    check_fallback(wide_heads, "heads of up to 512")
    check_fallback(wide_keys, "keys of up to 256")
    check_fallback(tiny, "cannot draft: .* keys of up to 256", draft=wide_keys)
    # The backend takes 33 MiB. The weights would fit beside that, but leave too little.
    check_fallback(tiny, "out of memory", share=36 << 20)


def check_share(folder):
    share = value("working_set").value = 64 << 20
    llm = load(folder, device="metal")
    runtime = llm._runtime
    spare = share - runtime.model.weight_bytes
    assert engine_of(llm).memory_limit == spare * 3 // 4
    assert runtime.context == spare * 3 // 4 // runtime.model.kv_bytes(runtime.backend, 64) * 64


def check_health(folder):
    from support.serving import serving  # the clients are slow to import under the sanitizer

    def ask_both():
        reply = server.ask("/v1/completions", {"model": "any", "prompt": "a", "max_tokens": 1})
        health = server.ask("/health", method="GET")
        return reply.status, health.status, health.json["status"]

    with serving(load(folder, device="metal")) as server:
        value("failing_buffer").value = 1
        assert ask_both() == (500, 200, "ok")
        assert ask_both() == (200, 200, "ok")
        value("failing_commands").value = 1
        assert ask_both() == (500, 503, "failed")
        assert ask_both() == (500, 503, "failed")


def check_damaged_file(folder, copy):
    load(folder, device="cpu")
    [converted] = kapitsa_home().rglob("*.kap")
    shutil.copy(converted, copy)
    with copy.open("r+b") as file:
        file.seek(converted.stat().st_size // 16384 // 2 * 16384)
        file.write(b"damage")
    with pytest.raises(KapitsaError, match="fails its checksum"):
        kapitsa.load(copy, device="metal")


def test_the_self_test_runs_once_and_is_remembered(emulation, tiny, home):
    emulation.call(check_memory, tiny)


def test_a_wrong_kernel_is_named_and_the_cpu_takes_over(emulation, tiny, home, tmp_path):
    faulty = emulation.with_fault(tmp_path, "rows.metal", "times_sigmoid(gate, argument)", "gate")
    for tested in (True, False):
        device, told, ran = faulty.call(open_automatically, tiny)
        assert (device, ran) == ("cpu", tested)
        assert "running on the CPU, because Metal cannot be used: the kernel glu gives" in told
    assert "the kernel glu gives" in faulty.call(refusal, tiny)
    status, printed = faulty.call(run_check, tiny, "--max-tokens", 2)
    assert status == 1
    assert "FAULT     Metal's kernels against the CPU's: the kernel glu" in printed


def test_errors_from_metal_are_passed_on_and_not_remembered(emulation, tiny, home):
    emulation.call(check_passing_trouble, tiny)


def test_a_failure_in_a_reply_returns_no_wrong_token_and_leaks_nothing(emulation, targets):
    emulation.call(check_failures_in_a_reply, targets["hybrid"])


def test_auto_takes_the_cpu_for_a_model_that_metal_cannot_run(emulation, tiny, tmp_path):
    from support.tiny import HYBRID, make_model, save_model  # imports torch

    wide_heads = save_model(tmp_path / "wide-heads", make_model(head_dim=544))
    wide_keys = save_model(tmp_path / "wide-keys", make_model(HYBRID, linear_key_head_dim=288))
    emulation.call(check_fallbacks, tiny, wide_heads, wide_keys)


def test_the_memory_limit_and_the_context_fit_the_share_of_the_gpu(emulation, tmp_path):
    from support.tiny import make_model, save_model  # imports torch

    emulation.call(check_share, save_model(tmp_path, make_model(max_position_embeddings=2**20)))


def test_the_server_is_unhealthy_once_a_command_buffer_has_failed(emulation, tiny):
    emulation.call(check_health, tiny)


def test_mapped_weights_are_verified(on_metal, tiny, home, tmp_path):
    on_metal(check_damaged_file, tiny, tmp_path / "damaged.kap")


def test_kapitsa_check_compares_metal_with_the_cpu(on_metal, tiny):
    status, printed = on_metal(
        run_check, tiny, "hello", "--max-tokens", 8, "--device", "metal", "--kv", "q8"
    )
    assert status == 0
    assert "close     Metal's kernels against the CPU's" in printed
    assert "same      random trees" in printed
    assert " against metal-" in printed
