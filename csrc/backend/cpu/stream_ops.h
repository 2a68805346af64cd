#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/stream_ops.h"

namespace kapitsa::cpu {

std::unique_ptr<StreamOps> make_stream_ops(const Kernels& kernels, ThreadPool& pool);

}  // namespace kapitsa::cpu
