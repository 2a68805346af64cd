#pragma once

#include <cstdint>

#include "backend/cpu/thread_pool.h"
#include "backend/views.h"

namespace kapitsa::cpu {

// Calls work(row) for each row, on several threads if that is worth a hand-over.
template <typename Work>
void for_each_row(ThreadPool& pool, Rows rows, const Work& work) {
  constexpr int64_t kValuesWorthSharing = 8192;
  if (int64_t{rows.count} * rows.width < kValuesWorthSharing) {
    for (int row = 0; row < rows.count; ++row) work(row);
  } else {
    pool.run(rows.count, [&](int row, int /*thread*/) { work(row); });
  }
}

}  // namespace kapitsa::cpu
