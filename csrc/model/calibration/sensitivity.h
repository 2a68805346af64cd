// Spends spare bytes on the matrices whose rounding changes the model's predictions most.
#pragma once

#include "model/calibration/calibrate.h"

namespace kapitsa::calibration {

// To follow round_to_four_bits. Each of `candidates` lists some of the job's originals by index,
// and is tried at 6 bits in turn, unless that would take over half of `spare_bytes`. The KL between
// that model and the 4-bit one, on the job's texts, shows how much of the error is that
// candidate's. Those with the most for their bytes are written again as q6g64, matrix by matrix, as
// far as `spare_bytes` goes.
void widen_most_sensitive(NativeWriter& writer, const Job& job,
                          std::span<const std::vector<int>> candidates, int64_t spare_bytes);

}  // namespace kapitsa::calibration
