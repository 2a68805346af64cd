#pragma once

#include <cstddef>
#include <vector>

namespace kapitsa {

// A piece of memory that a cache keeps alive. Shared pieces have one address, and so count once.
struct MemoryRegion {
  const void* address;
  size_t bytes;
};

using MemoryRegions = std::vector<MemoryRegion>;

}  // namespace kapitsa
