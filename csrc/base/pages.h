#pragma once

#include <cstddef>
#include <memory>

namespace kapitsa {

inline constexpr size_t kHugePage = size_t{2} << 20;

// AddressSanitizer sees an overrun only at the end of a block from the heap. In its builds every
// buffer is such a block, of exactly its size.
#ifdef KAPITSA_SANITIZE
inline constexpr bool kGuardedBuffers = true;
#else
inline constexpr bool kGuardedBuffers = false;
#endif

// Zeroed, page-aligned memory from the system. It becomes resident as it is touched, and large
// requests ask for huge pages: streaming weights through small ones is bound by the TLB.
std::shared_ptr<std::byte> allocate_pages(size_t bytes);

}  // namespace kapitsa
