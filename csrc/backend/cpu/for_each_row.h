#pragma once

#include <cstdint>

#include "backend/cpu/thread_pool.h"
#include "backend/views.h"

namespace kapitsa::cpu {

// A task for each row, on as many threads as that is worth.
inline Job row_job(Rows rows) {
  constexpr int64_t kWorkPerValue = 2;
  return {.tasks = rows.count,
          .work = kWorkPerValue * rows.count * rows.width,
          .input_bytes = int64_t{sizeof(float)} * rows.width};
}

template <typename Work>
void for_each_row(ThreadPool& pool, Rows rows, const Work& work) {
  pool.run(row_job(rows), [&](int row, int /*thread*/) { work(row); });
}

}  // namespace kapitsa::cpu
