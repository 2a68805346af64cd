#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {

extern constinit const Kernels kKernels = {
    .quantize_row = quantize_row,
    .rotate = rotate,
    .rotate_back = rotate_back,
    .quantized_product = quantized_product,
    .float_product = float_product,
    .rms_norm = rms_norm,
    .glu = glu,
    .soft_cap = soft_cap,
    .sigmoid_gate = sigmoid_gate,
    .add_scaled = add_scaled,
    .rotate_head = rotate_head,
    .store_kv = store_kv,
    .attend = attend,
    .store_kv_q8 = store_kv_q8,
    .round_query = round_query,
    .attend_split = attend_split,
    .fold_part = fold_part,
    .finish_part = finish_part,
    .delta_head = delta_head,
    .rank = rank,
    .dot = dot,
    .add_gram = add_gram,
    .round_strip = round_strip,
};

}  // namespace kapitsa::cpu::KAPITSA_ISA
