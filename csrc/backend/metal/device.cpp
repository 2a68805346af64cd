#include "backend/metal/device.h"

#include <algorithm>
#include <utility>

namespace kapitsa::metal {
namespace {

constexpr double kMegabyte = 1e6;
// Weights must leave this much of the GPU's share, or an eighth if that is less, for activations
// and caches. Otherwise a model could load and then fail its first pass.
constexpr size_t kSpareBytes = size_t{1} << 30;

}  // namespace

Allocation::~Allocation() {
  if (device) device->forget(*this);
}

std::shared_ptr<Device> Device::open() {
  static std::mutex mutex;
  static std::weak_ptr<Device> shared;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device> device = shared.lock();
  if (!device) shared = device = std::make_shared<Device>();
  return device;
}

const Kernel& Device::kernel(std::string_view name) {
  const std::scoped_lock lock(kernels_mutex_);
  if (const auto found = kernels_.find(name); found != kernels_.end()) return *found->second;

  const auto all = shaders();
  const auto shader = std::ranges::find(all, name, &Shader::kernel);
  require(shader != all.end(), "there is no Metal kernel ", name);
  std::string problem;
  std::shared_ptr<Library>& library = libraries_[{shader->file, shader->only}];
  if (!library) library = driver_.compile(*shader, problem);
  require<Unfit>(library != nullptr, "Metal cannot compile ", shader->file, ": ", problem);
  std::shared_ptr<Kernel> kernel = driver_.build(*library, shader->kernel, problem);
  require<Unfit>(kernel != nullptr, "Metal cannot compile ", name, ": ", problem);
  return *kernels_.emplace(name, std::move(kernel)).first->second;
}

void Device::check_room(size_t bytes, bool weights) const {
  const auto megabytes = [](size_t count) { return static_cast<double>(count) / kMegabyte; };
  const size_t longest = driver_.longest_buffer();
  require_fit(bytes <= longest, "a tensor of ", megabytes(bytes), " MB exceeds the ",
              megabytes(longest), " MB of a Metal buffer; use fewer bits, or device 'cpu'");
  const size_t most = driver_.memory_share();
  const size_t spare = weights ? std::min(kSpareBytes, most / 8) : 0;
  const std::scoped_lock lock(memory_mutex_);
  require_fit(allocated_ + bytes + spare <= most, "out of memory: the GPU may use ",
              megabytes(most),
              " MB, and needs more; use fewer bits or device 'cpu', or raise iogpu.wired_limit_mb");
}

Buffer Device::allocate(size_t bytes) {
  const size_t size = std::max<size_t>(bytes, 1);  // Metal has no empty buffer
  check_room(size, /*weights=*/false);
  return adopt(driver_.allocate(size), {nullptr, size, 0});
}

// A buffer for each matrix stays far below the longest, where one for the file might not.
Buffer Device::share(const Mapping& mapping) {
  check_room(mapping.size, /*weights=*/true);
  return adopt(driver_.share(mapping), mapping);
}

Buffer Device::adopt(Memory memory, const Mapping& extent) {
  require_fit(memory.object != nullptr, "out of memory: Metal cannot make a buffer of ",
              extent.size, " bytes");
  const auto allocation = std::make_shared<Allocation>();
  allocation->file_pages = extent.pages;
  allocation->object = std::move(memory.object);
  allocation->host = memory.host;
  allocation->address = memory.address;
  allocation->size = extent.size;

  const std::scoped_lock lock(memory_mutex_);
  allocations_.emplace(allocation->host, allocation.get());
  allocation->device = shared_from_this();
  allocated_ += allocation->size;
  return {allocation, allocation->host + extent.offset};
}

void Device::forget(const Allocation& allocation) {
  const std::scoped_lock lock(memory_mutex_);
  allocations_.erase(allocation.host);
  allocated_ -= allocation.size;
}

Allocation* Device::find(const void* start, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(start);
  const std::scoped_lock lock(memory_mutex_);
  const auto after = allocations_.upper_bound(first);
  if (after == allocations_.begin()) return nullptr;
  Allocation* found = std::prev(after)->second;
  return first + bytes <= found->host + found->size ? found : nullptr;
}

}  // namespace kapitsa::metal
