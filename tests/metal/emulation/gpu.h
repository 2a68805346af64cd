// Runs a compiled kernel as a GPU would, with a fiber for each thread. One caller at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "Metal/MTLTypes.h"

namespace emulation {

using Uint3 = uint32_t __attribute__((ext_vector_type(3)));

// compile_shader.py adds a table of these to each library. It ends with a null name.
struct Kernel {
  const char* name;
  void (*function)(const void* arguments, Uint3 group, uint16_t simd, uint16_t lane);
  void* threadgroup_memory;
  size_t threadgroup_bytes;
};

inline constexpr int kLanes = 32;
inline constexpr int kMostThreads = 256;

// Within its threadgroup, the one that is running.
int current_thread();

void run_kernel(const Kernel& kernel, const void* arguments, MTLSize groups, int threads);

}  // namespace emulation
