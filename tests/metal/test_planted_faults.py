"""The suite must fail when a shader is wrong. Each fault recompiles one file."""

import pytest

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
TREES = "attention_over_chains"
DEVICE_BARRIER = "threadgroup_barrier(mem_flags::mem_device);"
MISMATCH = "(metal)"
QWEN4 = "trials_of_qwen4"
# The self-test says this only of values that are all within its tolerance.
INEXACT = "gives a row other bits beside other rows than alone"

# The shader, what it says, what it is made to say, the tests to run, and what they must print.
FAULTS = {
    "no barrier in a norm": ("rows.metal", BARRIER, "", "rms_norm", MISMATCH),
    "no barrier in a product": (
        "product.metal",
        f"{BARRIER}  // the",
        "//",
        "awkward_shapes",
        MISMATCH,
    ),
    "no barrier after listing levels": (
        "embed.metal",
        f"{BARRIER}  // all levels",
        "//",
        "embedding",
        MISMATCH,
    ),
    "no barrier before the walk": (
        "accept.metal",
        f"{BARRIER}  // every",
        "//",
        "accept_walk",
        MISMATCH,
    ),
    "no barrier after routing": (
        "experts.metal",
        f"{DEVICE_BARRIER}  // all rows",
        "//",
        "expert",
        MISMATCH,
    ),
    "no barrier before staging": ("attention.metal", f"{BARRIER}  // the", "//", TREES, MISMATCH),
    "no barrier after staging": ("attention.metal", f"{BARRIER}  // this", "//", TREES, MISMATCH),
    "no barrier before adding a wide head's scores": (
        "attention.metal",
        f"{BARRIER}  // every slice",
        "//",
        "self_test_passes",
        "the kernel attend_512 gives",
    ),
    "a row number as a position in attention": (
        "attention.metal",
        "const int position = position_of(piece, piece.first + row);",
        "const int position = piece.history + piece.first + row;",
        TREES,
        MISMATCH,
    ),
    "a row number as a position in sampling": (
        "accept.metal",
        "args.tree->depth[row]",
        "row",
        "accept_walk",
        MISMATCH,
    ),
    "a sibling visible to attention": (
        "attention.metal",
        "row = piece.tree->parent[row];",
        "row -= 1;",
        TREES,
        MISMATCH,
    ),
    "a sibling visible to the delta rule": (
        "delta.metal",
        "if (step.restore != kNone)",
        "if (false)",
        "delta_rule",
        MISMATCH,
    ),
    "a sibling's group in sparse attention": (
        "sparse.metal",
        "slot_at(piece, at * args.group_size + member)",
        "at * args.group_size + member",
        QWEN4,
        "where the CPU gives",
    ),
    "a tree's unfinished group in another order": (
        "sparse.metal",
        "= slot_at(piece, unfinished + at);",
        "= slot_at(piece, piece.tree != nullptr ? position_of(piece, piece.first) - at"
        " : unfinished + at);",
        QWEN4,
        f"sparse.metal {INEXACT}",
    ),
    "a tree's index key rounded in another way": (
        "sparse.metal",
        "mean[at] = sum / float(args.group_size);",
        "mean[at] = piece.tree != nullptr ? sum * (1.0f / float(args.group_size))"
        " : sum / float(args.group_size);",
        QWEN4,
        f"sparse.metal {INEXACT}",
    ),
    "a lone row's streams summed in another way": (
        "streams.metal",
        "sum += times_sigmoid(values[at], gates[at]);",
        "sum = args.wide.count == 1 ? fma(values[at], times_sigmoid(1.0f, gates[at]), sum)"
        " : sum + times_sigmoid(values[at], gates[at]);",
        QWEN4,
        f"streams.metal {INEXACT}",
    ),
    "a lone row's n-grams added in another order": (
        "streams.metal",
        "row_of(args.state, group.y)[at] += silu(sum) + row_of(args.taken, group.y)[at];",
        "if (args.state.count == 1) row_of(args.state, group.y)[at] += silu(sum);"
        " row_of(args.state, group.y)[at] +="
        " (args.state.count == 1 ? 0.0f : silu(sum)) + row_of(args.taken, group.y)[at];",
        QWEN4,
        f"streams.metal {INEXACT}",
    ),
    "a tree's short convolution without fused sums": (
        "short_convolution.metal",
        "sum = fma(weights.back[back], inputs.back[back], sum);",
        "sum = args.parents != nullptr ? sum + weights.back[back] * inputs.back[back]"
        " : fma(weights.back[back], inputs.back[back], sum);",
        "self_test_passes",
        f"short_convolution {INEXACT}",
    ),
    "an overrun of a buffer": (
        "rows.metal",
        "at < width; at += kThreads) out[at]",
        "at <= width; at += kThreads) out[at]",
        "rms_norm",
        "AddressSanitizer",
    ),
    "an overrun of threadgroup memory": (
        "rows.metal",
        "float parts[kSimdgroups];",
        "float parts[kSimdgroups - 1];",
        "rms_norm",
        "global-buffer-overflow",
    ),
    "a misaligned load": (
        "kv.metal",
        "first = 8 * thread_number",
        "first = 4 * thread_number",
        TREES,
        "misaligned address",
    ),
    "a sum that some lanes skip": (
        "rows.metal",
        "squares = simd_sum(squares);",
        "if (first < width) squares = simd_sum(squares);",
        "rms_norm",
        "the lanes of row_steps diverged",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_fails(emulation, tmp_path, fault):
    shader, right, wrong, tests, expected = FAULTS[fault]
    result = emulation.with_fault(tmp_path, shader, right, wrong).run(tests)
    assert result.returncode != 0
    assert expected in result.stdout
