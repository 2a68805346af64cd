// How a cache describes itself for the disk: a short record of values, and its large blocks of
// memory, which are stored apart so that snapshots can share them.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "base/bytes.h"

namespace kapitsa {

struct ArchiveWriter : ByteWriter {
  std::vector<std::span<const std::byte>> blocks;
};

struct ArchiveReader : ByteReader {
  // Has the memory filled with the next block, once all of the archive has been gone through. Given
  // none, it passes over that block.
  std::function<void(std::span<std::byte>)> read_block;
};

}  // namespace kapitsa
