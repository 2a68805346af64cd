#pragma once

#include <cstddef>
#include <memory>

namespace kapitsa {

// Zeroed, page-aligned memory from the system. It becomes resident as it is touched, and large
// requests ask for huge pages: streaming weights through small ones is bound by the TLB.
std::shared_ptr<std::byte> allocate_pages(size_t bytes);

}  // namespace kapitsa
