// Buffers, and the sets that keep them resident.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "Metal/MTLTypes.h"
#include "objects.h"

namespace emulation {

inline constexpr size_t kPage = 16 << 10;

inline size_t whole_pages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

// Held while a command buffer runs, and while a buffer is made or freed.
inline std::recursive_mutex the_gpu;

// The GPU has its own view of the pages, at another address and with a guard page after it.
struct Buffer : Object {
  static inline std::set<Buffer*> all;

  // Takes over the pages, unless they are a file's.
  Buffer(void* pages, size_t bytes, bool of_file);
  ~Buffer() override;

  // Any other use of the view then faults.
  void allow(MTLResourceUsage usage);

  void* contents() const { return host; }
  void* address() const { return view; }
  Method find(std::string_view selector) const override;

  void* host;
  size_t length;
  bool shared;
  size_t mapped = whole_pages(length);
  char* view = nullptr;
  MTLResourceUsage allowed = 0;
};

// Changes take effect at a commit, and until then a removed buffer is still retained.
struct ResidencySet : Object {
  void add(Buffer* buffer) { next.emplace(buffer, Strong(buffer)); }
  void remove(Buffer* buffer) { check(next.erase(buffer) == 1, "the buffer is not in the set"); }
  void commit() { members = next; }
  void request() {
    requested = true;
    ++value("residency_requests");
  }
  Method find(std::string_view selector) const override;

  std::map<Buffer*, Strong<Buffer>> members, next;
  bool requested = false;
};

}  // namespace emulation
