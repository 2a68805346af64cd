#pragma once

#include <cstdint>

#include "backend/cpu/thread_pool.h"
#include "backend/views.h"

namespace kapitsa::cpu {

// Calls work(row) for each row, on as many threads as that is worth.
template <typename Work>
void for_each_row(ThreadPool& pool, Rows rows, const Work& work) {
  constexpr int64_t kWorkPerValue = 2;
  pool.run({.tasks = rows.count,
            .work = kWorkPerValue * rows.count * rows.width,
            .input_bytes = int64_t{sizeof(float)} * rows.width},
           [&](int row, int /*thread*/) { work(row); });
}

}  // namespace kapitsa::cpu
