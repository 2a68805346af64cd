"""What the kernels do at real shapes, as the stand-in counts it."""

import re
import subprocess

import pytest

from support.emulation import counting, value
from support.llms import engine_of, load, request_of


def counts(emulation, *arguments, **settings):
    printed = subprocess.check_output(
        [emulation.folder / "metal_counts", *arguments],
        env=emulation.environment(**settings),
        text=True,
    )
    print(printed)
    lines = (line.split(" = ") for line in printed.splitlines())
    return {name: float(count) for name, count in lines}


def count_barriers(folder, quantize):
    """In a round whose attention has more than one split, by its rows."""
    llm = load(folder, "context", device="metal", quantize=quantize, kv="q8")
    value("dry").value = 1  # every token is then 0, which the context drafter soon guesses
    found = {}
    for rows in (1, 8):
        engine = engine_of(llm)
        options = {"rows": rows, "temperature": 1, "ignore_eos": True, "max_tokens": 20}
        number = engine.add(request_of(llm, [0] * 260, options))
        while not engine.take(number).tokens:
            engine.step()
        with counting("barriers") as grown:
            engine.step()
        found[rows] = grown["barriers"]
        engine.cancel(number)
    return found


@pytest.mark.parametrize("weights", ["q4", "a4g64bf16", "k4", "k6h"])
def test_products_waste_little(emulation, weights):
    found = counts(emulation.metered(), f"type={weights}", "products", "experts")
    assert 1 <= found["multiply-adds, 1 row"] <= 1.5
    assert 1 <= found["multiply-adds, experts at 8 rows"] <= 2
    assert 1 <= found["lines per load"] <= 8
    assert found["input bytes per multiply-add"] == 4 / 32
    assert found["idle threadgroups"] <= 0.1
    assert found["sizes offered"] == len([1, 2, 3, 8, 16, 32])


def test_attention_spreads_one_row_over_the_gpu(emulation):
    assert counts(emulation.metered(), "attention")["working simdgroups"] >= 160


# The most other instructions for each weight, at 1 and 8 rows. The aim is 2.5, and these keep a
# type above it: codes of 6 bits lie in two planes; a bias for every 32 columns, or a scale for
# every 16, is shared by few weights; and a lane needs one more shift to find its 2-bit codes.
INSTRUCTIONS = {
    "f32|f16|bf16|q[24]g.*|q4|q8|a[48]g(64|128).*|iq[34].*|mxfp4": (2.5, 2.5),
    "iq2": (2.5, 2.87),
    "a8g32.*": (2.5, 2.82),
    "a4g32.*": (2.5, 3.04),
    "a2g(64|128).*": (2.5, 2.62),
    "a2g32.*": (2.5, 3.17),
    "k4": (2.5, 3.15),
    "k4h": (2.52, 3.0),
    "k4hf": (2.75, 4.39),
    "k2": (2.75, 4.51),
    "q6|q6g64": (2.95, 3.39),
    "a6g(64|128).*": (2.97, 3.43),
    "a6g32.*": (2.99, 3.98),
    "k6": (3.1, 4.09),
    "k6h": (3.21, 3.94),
}


def test_unpacking_a_weight_takes_few_instructions(emulation):
    found = counts(emulation.counted(), "instructions")
    types = {name.split()[0] for name in found}
    assert len(types) == 58
    for weights in types:
        [limits] = [most for names, most in INSTRUCTIONS.items() if re.fullmatch(names, weights)]
        for rows, limit in zip((1, 8), limits, strict=True):
            assert (0.5 if weights == "f32" else 1) < found[f"{weights} at {rows}"] <= limit, (
                weights,
                rows,
            )


@pytest.mark.parametrize(
    "settings",
    [{"backward_products": 1}, {"product_us": 0, "fma_us": 1}],
    ids=["other bits", "slower"],
)
def test_one_row_takes_the_tile_if_the_scalar_form_will_not_do(emulation, settings):
    found = counts(emulation.metered(), "products", **settings)
    assert found["multiply-adds, 1 row"] >= 8
    assert found["sizes offered"] == len([8, 16, 32])


def test_rows_keep_their_bits_where_a_matrix_product_sums_in_another_order(emulation):
    emulation.check("the_self_test_passes", backward_products=1)


def test_barriers_in_a_round_of_forty_hybrid_layers_with_experts(emulation, tmp_path):
    from support.tiny import HYBRID_MOE, make_model, save_model  # imports torch

    layers = (["linear_attention"] * 3 + ["full_attention"]) * 10
    model = make_model(
        HYBRID_MOE, num_hidden_layers=40, layer_types=layers, max_position_embeddings=2048
    )
    folder = save_model(tmp_path, model)
    assert emulation.call(count_barriers, folder, "q8") == {1: 397, 8: 397}
    assert emulation.call(count_barriers, folder, "q4") == {1: 487, 8: 487}  # with its rotations
