#pragma once

#include "backend/backend.h"
#include "backend/cpu/thread_pool.h"

namespace kapitsa::cpu {

// The Backend operation. Threads divide the channels.
void run_short_convolution(ThreadPool& pool, const RecurrentLayer& layer,
                           const ShortConvolution& convolution, Rows in, Rows out);

}  // namespace kapitsa::cpu
