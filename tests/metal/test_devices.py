"""Choosing a device, the self-test, and failures as a user sees them."""

import contextlib
import gc
import io
import itertools
import re
import shutil
import signal

import pytest

import kapitsa
from kapitsa import KapitsaError, _core
from kapitsa._base.home import home as kapitsa_home
from kapitsa._base.home import own_files
from kapitsa._cli.main import main
from kapitsa._engine import device as choosing
from support.emulation import counting, value
from support.llms import PROMPT, engine_of, load


def set_speeds(cpu_ms=1, gpu_ms=1):
    """What the next timing will find. Passes are timed on the GPU first, six on each backend."""
    steps = itertools.chain([gpu_ms] * 12, itertools.repeat(cpu_ms))
    choosing._clock_ms = itertools.accumulate(100 * step for step in steps).__next__


def open_automatically(folder, speeds=(), **options):
    """The backend's name, what the user was told, and whether the common self-test ran."""
    set_speeds(*speeds)
    with contextlib.redirect_stderr(io.StringIO()) as told, counting("ran glu") as counts:
        name = load(folder, **options)._runtime.backend.name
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
    device, told, tested = open_automatically(folder)
    assert (device, tested) == ("metal", True)
    assert re.match(r"Compiling and testing Metal kernels: common .* 100%", told)
    assert "kapitsa:" not in told
    assert open_automatically(folder) == ("metal", "", False)
    [record] = (kapitsa_home() / "devices").iterdir()
    assert list(own_files("devices")) == [record]  # so kapitsa cache can clear it
    record.write_bytes(b"\xff")
    assert open_automatically(folder)[::2] == ("metal", True)


def check_only_what_is_needed(folder):
    variants = ["f32", "q8", "q4", "attend_64", "attend_q8_64", "attend_128"]

    def compiled_and_tested(**options):
        with counting(*(f"compiled {name}" for name in variants)) as counts:
            told = open_automatically(folder, device="metal", **options)[1]
        compiled = [name for name in variants if counts[f"compiled {name}"]]
        return compiled, re.findall(r"Metal kernels: (\w+)", told)

    assert compiled_and_tested() == (["f32", "attend_64"], ["common"])
    compiled, tested = compiled_and_tested(quantize="q8", kv="q8")
    assert {"q8", "attend_q8_64"} <= set(compiled) <= set(variants) - {"q4", "attend_128"}
    assert tested == ["q8", "attend_q8_64"]
    assert compiled_and_tested(quantize="q8", kv="q8")[1] == []


def check_interrupt(folder):
    """Ctrl-C comes as the second trial is about to start."""

    @contextlib.contextmanager
    def interrupted_bar(_):
        yield lambda share: share > 0 and signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    usual, choosing.task_bar = choosing.task_bar, interrupted_bar
    with pytest.raises(KeyboardInterrupt):
        load(folder)
    assert value("dispatches").value == 1
    assert value("live_objects").value == 0
    choosing.task_bar = usual
    assert open_automatically(folder)[::2] == ("metal", True)


def check_wrong_weight_type(folder):
    for _ in range(2):
        device, told, _ = open_automatically(folder, quantize="q8", kv="f16")
        assert device == "cpu"
        assert re.search("because Metal cannot run .*: the kernel product_q8_8 gives", told)
    assert "Compiling" not in told
    assert open_automatically(folder)[0] == "metal"


def check_speed(folder, other, third):
    device, told, _ = open_automatically(folder, speeds=(1, 2))
    assert device == "cpu"
    assert f"running {folder} on the CPU, because it was clearly faster than Metal" in told
    with counting("dispatches") as counts:
        device, told, _ = open_automatically(folder, speeds=(2, 1), threads=2)
    assert (device, counts["dispatches"]) == ("cpu", 0)
    assert "clearly faster" in told
    assert open_automatically(folder, device="metal")[:2] == ("metal", "")

    assert open_automatically(other, speeds=(1, 1.2))[0] == "metal"
    assert open_automatically(other, speeds=(1, 9))[:2] == ("metal", "")

    weights = load(third, device="cpu")._runtime.model.weight_bytes
    _core.usable_memory = lambda _: 3 * weights // 2
    assert open_automatically(third, speeds=(1, 9))[:2] == ("metal", "")


def check_passing_trouble(folder):
    value("failing_library").value = 2
    device, told, _ = open_automatically(folder)
    assert device == "cpu"
    assert "Metal cannot compile draft.metal" in told
    assert "unknown type name 'an'" in told

    value("broken_product_f32_8").value = 1
    device, told, _ = open_automatically(folder)
    assert device == "cpu"
    assert "Metal cannot be used: Metal cannot compile product_f32_8" in told

    value("failing_commands").value = 1
    assert "Impacting Interactivity" in refusal(folder)
    assert not (kapitsa_home() / "devices").exists()

    gc.collect()  # the traceback held the backend
    value("no_device").value = 1
    assert open_automatically(folder) == ("cpu", "", False)
    assert refusal(folder) == "device 'metal' is not available: this machine has no Apple GPU"
    assert value("live_objects").value == 0


def check_unsupported_gpu(folder):
    value("family").value = 6
    cause = "the GPU 'Emulated GPU' lacks simdgroup matrices, which came with the family Apple7"
    with counting("compiled f32", "pipelines", "buffers") as counts:
        device, told, _ = open_automatically(folder)
        assert device == "cpu"
        assert f"on the CPU, because Metal cannot be used: {cause}" in told
        assert refusal(folder).startswith(f"device 'metal' is not available: {cause}")
        status, printed = run_check(folder, "--max-tokens", 2)
    assert (status, "FAULT" in printed) == (0, False)
    assert set(counts.values()) == {0}
    assert not (kapitsa_home() / "devices").exists()

    value("family").value = 9
    assert open_automatically(folder)[0] == "metal"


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
    set_speeds()
    value("working_set").value = share
    with contextlib.redirect_stderr(io.StringIO()) as told:
        llm = load(folder, draft)
    assert llm._runtime.backend.name.startswith("cpu")
    [said] = re.findall("kapitsa: (.*)", told.getvalue())
    assert re.fullmatch(
        f"running .* on the CPU, because Metal cannot run the model: .*{reason}.*", said
    )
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


def test_a_model_has_only_its_own_kernels_compiled_and_tested(emulation, tiny, home):
    emulation.call(check_only_what_is_needed, tiny)


def test_ctrl_c_ends_the_self_test_and_leaves_no_verdict(emulation, tiny, home):
    emulation.call(check_interrupt, tiny)


def test_a_wrong_weight_type_sends_only_its_models_to_the_cpu(emulation, tiny, home, tmp_path):
    right = "out.low = float4(as_type<char4>(word));"
    faulty = emulation.with_fault(tmp_path, "product.metal", right, "out.low = float4(0.0f);")
    faulty.call(check_wrong_weight_type, tiny)


def test_auto_takes_the_cpu_if_it_is_clearly_faster_and_keeps_to_that(emulation, targets, home):
    emulation.call(check_speed, targets["llama"], targets["moe"], targets["smollm3"], eager=1)


def test_a_wrong_kernel_is_named_and_the_cpu_takes_over(emulation, tiny, home, tmp_path):
    faulty = emulation.with_fault(tmp_path, "rows.metal", "times_sigmoid(gate, argument)", "gate")
    for tested in (True, False):
        device, told, ran = faulty.call(open_automatically, tiny)
        assert (device, ran) == ("cpu", tested)
        assert "on the CPU, because Metal cannot be used: the kernel glu gives" in told
        assert (f"(delete {home / 'devices'}/kapitsa-" in told) is not tested
    assert "the kernel glu gives" in faulty.call(refusal, tiny)
    status, printed = faulty.call(run_check, tiny, "--max-tokens", 2)
    assert status == 1
    assert "FAULT     Metal's kernels against the CPU's: the kernel glu" in printed


def test_errors_from_metal_are_passed_on_and_not_remembered(emulation, tiny, home):
    emulation.call(check_passing_trouble, tiny)


def test_a_gpu_without_simdgroup_matrices_is_refused_and_is_no_fault(emulation, tiny, home):
    emulation.call(check_unsupported_gpu, tiny)


def test_the_operation_suite_leaves_out_a_gpu_without_simdgroup_matrices(emulation):
    emulation.check("rms_norm", family=6)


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
