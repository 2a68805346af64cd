// backend/metal/driver.h on CUDA, so that the shipped host and shaders meet concurrent hardware.
//
// Buffers are pinned host memory that the GPU maps, so both sides address them. Read-only weights
// are copied to the card. Kernels come ready-made from the folder in KAPITSA_RIG_KERNELS.
#include "backend/metal/driver.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "backend/metal/metal_backend.h"
#include "base/check.h"
#include "rig.h"

namespace kapitsa {
namespace {

constexpr size_t kStreams = 4;

size_t least_on_card = std::numeric_limits<size_t>::max();
std::byte card_fill = {};

std::string message_of(cudaError_t status) {
  return std::string("CUDA: ") + cudaGetErrorString(status);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) fail(message_of(status));
}

// As embed_shaders.cmake names its files.
std::string unit_of(const metal::Shader& shader) {
  const std::string file = shader.file;
  const std::string only = shader.only;
  const size_t start = only.find('(') + 1;
  const std::string stem = file.substr(0, file.find('.'));
  return only.empty() ? stem : stem + "." + only.substr(start, only.find(',') - start);
}

// Where pages are smaller than Apple's, a mapping may end in some that lie beyond its file. To read
// one would be a fault, but a system call only fails.
size_t readable_bytes(const Mapping& mapping) {
  std::array<int, 2> ends = {};
  require(::pipe(ends.data()) == 0, "no pipe to be had");
  const auto page = static_cast<size_t>(::getpagesize());
  size_t size = mapping.size;
  while (size >= page && ::write(ends[1], mapping.pages.get() + size - 1, 1) != 1) size -= page;
  for (const int end : ends) ::close(end);
  return size;
}

}  // namespace

void rig::put_on_card(size_t least_bytes, std::byte fill) {
  least_on_card = least_bytes;
  card_fill = fill;
}

double rig::rated_bandwidth() {
  int kilohertz = 0;
  int bits = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0));
  check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, 0));
  return 2 * 1e3 * kilohertz * bits / 8;  // two transfers a cycle
}

namespace metal {

// Destructors ignore errors, since the runtime may have ended before them.

struct Library {
  ~Library() {
    if (handle != nullptr) cudaLibraryUnload(handle);
  }
  cudaLibrary_t handle = nullptr;
};

struct Kernel {
  cudaKernel_t handle = nullptr;
};

struct BufferObject {
  ~BufferObject() {
    if (pinned != nullptr) cudaFreeHost(pinned);
    if (on_card != nullptr) cudaFree(on_card);
    std::free(unseen);
  }
  void* pinned = nullptr;
  void* on_card = nullptr;
  void* unseen = nullptr;  // see put_on_card
};

struct Driver::State {
  cudaDeviceProp properties = {};
};

// So that without a GPU the tests fail, and do not pass on the CPU alone.
Gpu find_gpu() { return Gpu::kPresent; }

Driver::Driver() : state_(std::make_unique<State>()) {
  check(cudaGetDeviceProperties(&state_->properties, 0));
}

Driver::~Driver() = default;

std::string Driver::name() const { return state_->properties.name; }
size_t Driver::memory_share() const { return state_->properties.totalGlobalMem; }
size_t Driver::longest_buffer() const { return memory_share(); }

std::shared_ptr<Library> Driver::compile(const Shader& shader, std::string& problem) {
  const char* folder = std::getenv("KAPITSA_RIG_KERNELS");
  require(folder != nullptr, "KAPITSA_RIG_KERNELS is not set");
  const std::string path = std::string(folder) + "/" + unit_of(shader) + ".cubin";
  auto library = std::make_shared<Library>();
  const cudaError_t status = cudaLibraryLoadFromFile(&library->handle, path.c_str(), nullptr,
                                                     nullptr, 0, nullptr, nullptr, 0);
  if (status == cudaSuccess) return library;
  problem = path + ": " + message_of(status);
  return nullptr;
}

std::shared_ptr<Kernel> Driver::build(const Library& library, const char* name,
                                      std::string& problem) {
  auto kernel = std::make_shared<Kernel>();
  const cudaError_t status = cudaLibraryGetKernel(&kernel->handle, library.handle, name);
  if (status == cudaSuccess) return kernel;
  problem = message_of(status);
  return nullptr;
}

Memory Driver::allocate(size_t bytes) {
  const auto object = std::make_shared<BufferObject>();
  if (bytes >= least_on_card) {
    object->unseen = std::calloc(bytes, 1);
    if (object->unseen == nullptr || cudaMalloc(&object->on_card, bytes) != cudaSuccess) return {};
    check(cudaMemset(object->on_card, static_cast<int>(card_fill), bytes));
    check(cudaStreamSynchronize(nullptr));
    return {object, static_cast<std::byte*>(object->unseen),
            reinterpret_cast<uint64_t>(object->on_card)};
  }
  if (cudaHostAlloc(&object->pinned, bytes, cudaHostAllocMapped) != cudaSuccess) return {};
  std::memset(object->pinned, 0, bytes);
  void* mapped = nullptr;
  check(cudaHostGetDevicePointer(&mapped, object->pinned, 0));
  return {object, static_cast<std::byte*>(object->pinned), reinterpret_cast<uint64_t>(mapped)};
}

Memory Driver::share(const Mapping& mapping) {
  const auto object = std::make_shared<BufferObject>();
  if (cudaMalloc(&object->on_card, mapping.size) != cudaSuccess) return {};
  check(cudaMemcpy(object->on_card, mapping.pages.get(), readable_bytes(mapping),
                   cudaMemcpyHostToDevice));
  check(cudaStreamSynchronize(nullptr));  // a copy from pageable memory may return before its end
  return {object, mapping.pages.get(), reinterpret_cast<uint64_t>(object->on_card)};
}

// The dispatches between two barriers are spread over streams, so they may really overlap. The
// first stream orders everything: the others wait for it before a wave, and it for them after.
struct Queue::State {
  struct Launch {
    cudaKernel_t kernel;
    std::vector<std::byte> arguments;
    Grid grid;
  };

  ~State() {
    for (cudaEvent_t event : {started, ended, handover}) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    for (cudaStream_t stream : streams) {
      if (stream != nullptr) cudaStreamDestroy(stream);
    }
  }

  // As on Metal, a failure shows at the next wait.
  void note(cudaError_t status) {
    if (status != cudaSuccess && failure.empty()) failure = message_of(status);
  }

  // A wait is for the event as it was last recorded, so one event serves for all.
  void order(cudaStream_t earlier, cudaStream_t later) {
    note(cudaEventRecord(handover, earlier));
    note(cudaStreamWaitEvent(later, handover, 0));
  }

  void launch_wave() {
    if (!std::exchange(running, true)) note(cudaEventRecord(started, streams[0]));
    const size_t used = std::min(wave.size(), kStreams);
    for (size_t other = 1; other < used; ++other) order(streams[0], streams[other]);
    for (size_t at = 0; at < wave.size(); ++at) {
      auto& [kernel, arguments, grid] = wave[at];
      void* parameter = arguments.data();
      const dim3 blocks(grid.x, grid.y, grid.z);
      const dim3 threads(grid.simdgroups * shader::kLanes);
      note(cudaLaunchKernel(kernel, blocks, threads, &parameter, 0, streams[at % kStreams]));
    }
    for (size_t other = 1; other < used; ++other) order(streams[other], streams[0]);
    wave.clear();
  }

  std::array<cudaStream_t, kStreams> streams = {};
  cudaEvent_t started = nullptr;
  cudaEvent_t ended = nullptr;
  cudaEvent_t handover = nullptr;
  std::vector<Launch> wave;
  bool running = false;  // since the last wait
  std::string failure;
};

Queue::Queue(Driver& /*driver*/) : state_(std::make_unique<State>()) {
  for (cudaStream_t& stream : state_->streams) {
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  check(cudaEventCreate(&state_->started));
  check(cudaEventCreate(&state_->ended));
  check(cudaEventCreateWithFlags(&state_->handover, cudaEventDisableTiming));
}

Queue::~Queue() = default;

bool Queue::open() { return true; }
void Queue::declare(const BufferObject& /*buffer*/, bool /*writable*/) {}

void Queue::dispatch(const Kernel& kernel, std::span<const std::byte> arguments, Grid grid) {
  state_->wave.push_back({kernel.handle, {arguments.begin(), arguments.end()}, grid});
}

void Queue::barrier() { state_->launch_wave(); }

void Queue::commit() {
  state_->launch_wave();
  state_->note(cudaEventRecord(state_->ended, state_->streams[0]));
}

Queue::Outcome Queue::wait() {
  float ms = 0;
  if (std::exchange(state_->running, false)) {
    state_->note(cudaEventSynchronize(state_->ended));
    state_->note(cudaEventElapsedTime(&ms, state_->started, state_->ended));
  }
  return {ms, std::exchange(state_->failure, {})};
}

}  // namespace metal
}  // namespace kapitsa
