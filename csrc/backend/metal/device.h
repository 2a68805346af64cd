// The GPU, its compiled kernels and its memory. A process has one, because weights loaded through
// one backend may be used through another. Any thread may call it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "backend/backend.h"
#include "backend/metal/driver.h"
#include "backend/metal/metal_backend.h"

namespace kapitsa::metal {

template <typename... Parts>
void require_fit(bool condition, const Parts&... parts) {
  require<Unfit>(condition, parts...);
}

class Device;

// One Metal buffer. Every Buffer that the device hands out shares the ownership of one.
struct Allocation : std::enable_shared_from_this<Allocation> {
  ~Allocation();

  std::shared_ptr<Device> device;
  std::shared_ptr<std::byte> file_pages;  // if it shares them; both must outlive the object
  std::shared_ptr<BufferObject> object;
  std::byte* host = nullptr;
  uint64_t address = 0;  // on the GPU
  size_t size = 0;
  std::atomic<uint64_t> declared_to = 0;  // the number of the last encoder that was told of it
};

class Device : public std::enable_shared_from_this<Device> {
 public:
  static std::shared_ptr<Device> open();

  Driver& driver() { return driver_; }
  std::string name() const { return driver_.name(); }
  size_t memory_share() const { return driver_.memory_share(); }

  // Compiles it on first use. Throws Unfit if Metal cannot.
  const Kernel& kernel(std::string_view name);

  Buffer allocate(size_t bytes);
  // Read-only, and not copied. The result points at the mapping's offset.
  Buffer share(const Mapping& mapping);

  // The buffer that holds all of these bytes, or null. The caller keeps it alive.
  Allocation* find(const void* start, size_t bytes) const;

 private:
  friend struct Allocation;

  Buffer adopt(Memory memory, const Mapping& extent);
  void check_room(size_t bytes, bool weights) const;
  void forget(const Allocation& allocation);

  Driver driver_;
  std::mutex kernels_mutex_;
  std::map<std::pair<std::string_view, std::string_view>, std::shared_ptr<Library>> libraries_;
  std::map<std::string, std::shared_ptr<Kernel>, std::less<>> kernels_;
  mutable std::mutex memory_mutex_;
  std::map<const std::byte*, Allocation*> allocations_;
  size_t allocated_ = 0;
};

}  // namespace kapitsa::metal
