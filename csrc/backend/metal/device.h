// The GPU, its compiled kernels and its memory. A process has one, because weights loaded through
// one backend may be used through another. Any thread may call it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>

#include "backend/backend.h"
#include "backend/metal/metal_backend.h"

namespace kapitsa::metal {

template <typename... Parts>
void require_fit(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw Unfit(message.str());
}

// Metal cannot build a kernel for this GPU.
class Unbuilt : public Unfit {
 public:
  using Unfit::Unfit;
};

class Device;
struct BufferObject;  // these hold Objective-C objects: see objects.h
struct DeviceObjects;
struct Kernel;

// One Metal buffer. Every Buffer that the device hands out shares the ownership of one.
struct Allocation : std::enable_shared_from_this<Allocation> {
  Allocation();
  ~Allocation();

  std::shared_ptr<Device> device;
  std::shared_ptr<std::byte> file_pages;  // if it shares them; they must outlive the object
  std::unique_ptr<BufferObject> object;
  std::byte* host = nullptr;
  uint64_t address = 0;  // on the GPU
  size_t size = 0;
  std::atomic<uint64_t> declared_to = 0;  // the number of the last encoder that was told of it
};

class Device : public std::enable_shared_from_this<Device> {
 public:
  static std::shared_ptr<Device> open();

  Device();
  ~Device();

  const std::string& name() const { return name_; }
  const DeviceObjects& objects() const { return *objects_; }

  // Builds its pipeline on first use. Throws Unbuilt if Metal cannot.
  const Kernel& kernel(std::string_view name);

  size_t memory_share() const;  // what the system lets the GPU use
  Buffer allocate(size_t bytes);
  // Read-only, and not copied. The result points at the mapping's offset.
  Buffer share(const Mapping& mapping);

  // The buffer that holds all of these bytes, or null. The caller keeps it alive.
  Allocation* find(const void* start, size_t bytes) const;

  // Wires what was allocated since the last call, and keeps all wired for some minutes.
  void update_residency();

 private:
  friend struct Allocation;

  Buffer adopt(const std::shared_ptr<Allocation>& allocation, size_t offset);
  void check_room(size_t bytes, bool weights) const;
  void forget(const Allocation& allocation);
  void keep_resident();

  std::unique_ptr<DeviceObjects> objects_;
  std::string name_;
  mutable std::mutex mutex_;
  std::map<const std::byte*, Allocation*> allocations_;
  size_t allocated_ = 0;
  bool residency_changed_ = false;
  int beats_left_ = 0;
  bool closing_ = false;
  std::condition_variable wake_;
  int owner_;  // the process that has the thread
  std::unique_ptr<std::thread> heartbeat_;
};

}  // namespace kapitsa::metal
