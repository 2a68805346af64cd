// A hostile Metal. Work runs as late as it may, a kernel can touch only the buffers that its
// encoder declared, Apple's limits are enforced, and any call that can fail can be made to.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <deque>
#include <fstream>
#include <iterator>
#include <mutex>
#include <set>
#include <thread>

#include "gpu.h"
#include "objects.h"
#include "traffic.h"

// clang-tidy comes without the sanitizer's header.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void __asan_poison_memory_region(const volatile void* start, size_t bytes);
extern "C" void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier)

namespace emulation {
namespace {

constexpr size_t kPage = 16 << 10;
constexpr size_t kMostThreadgroupBytes = 32 << 10;
constexpr size_t kMostInlineBytes = 4 << 10;
constexpr size_t kMostInFlight = 64;

std::recursive_mutex the_gpu;

void check(bool condition, const char* what) {
  if (!condition) violation(what);
}

bool fails_now(const char* countdown) {
  if (value(countdown) == 0) return false;
  return --value(countdown) == 0;
}

size_t setting_or(const char* name, size_t usual) { return value(name) > 0 ? value(name) : usual; }

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The GPU has its own view of the pages, at another address and with a guard page after it.
struct Buffer : Object {
  static inline std::set<Buffer*> all;

  Buffer(void* pages, size_t bytes, bool of_file) : host(pages), length(bytes), shared(of_file) {
    const std::scoped_lock lock(the_gpu);
    view = static_cast<char*>(
        ::mmap(nullptr, mapped + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    check(::mremap(host, 0, mapped, MREMAP_MAYMOVE | MREMAP_FIXED, view) == view,
          "a buffer's memory is not a shared mapping");
    ::mprotect(view, mapped, PROT_NONE);
    __asan_poison_memory_region(view + length, mapped - length);
    all.insert(this);
    meter_buffer(view, length);
    ++value("buffers");
    ++value("live_buffers");
  }

  ~Buffer() override {
    const std::scoped_lock lock(the_gpu);
    check(!shared || ::msync(host, mapped, MS_ASYNC) == 0,
          "pages were unmapped under their buffer");
    __asan_unpoison_memory_region(view + length / 8 * 8, mapped - length / 8 * 8);
    ::munmap(view, mapped + kPage);
    if (!shared) ::munmap(host, mapped);
    all.erase(this);
    forget_buffer(view);
    --value("live_buffers");
  }

  void allow(MTLResourceUsage usage) {
    if (std::exchange(allowed, usage) == usage) return;
    const int rights = ((usage & MTLResourceUsageRead) != 0 ? PROT_READ : 0) |
                       ((usage & MTLResourceUsageWrite) != 0 ? PROT_WRITE : 0);
    check(::mprotect(view, mapped, rights) == 0, "read-only pages were declared for writing");
  }

  void* contents() const { return host; }
  void* address() const { return view; }
  Method find(std::string_view selector) const override {
    static const Methods methods = {{"contents", method<&Buffer::contents>()},
                                    {"gpuAddress", method<&Buffer::address>()}};
    return find_in(methods, selector);
  }

  void* host;
  size_t length;
  bool shared;
  size_t mapped = (length + kPage - 1) / kPage * kPage;
  char* view = nullptr;
  MTLResourceUsage allowed = 0;
};

// Changes take effect at a commit, and until then a removed buffer is still retained.
struct ResidencySet : Object {
  void add(Buffer* buffer) { next.emplace(buffer, Strong(buffer)); }
  void remove(Buffer* buffer) { check(next.erase(buffer) == 1, "the buffer is not in the set"); }
  void commit() { members = next; }
  void request() { requested = true; }
  Method find(std::string_view selector) const override {
    static const Methods methods = {{"addAllocation:", method<&ResidencySet::add>()},
                                    {"removeAllocation:", method<&ResidencySet::remove>()},
                                    {"commit", method<&ResidencySet::commit>()},
                                    {"requestResidency", method<&ResidencySet::request>()}};
    return find_in(methods, selector);
  }
  std::map<Buffer*, Strong<Buffer>> members, next;
  bool requested = false;
};

struct CompileOptions : Object {
  void set_version(MTLLanguageVersion chosen) { version = chosen; }
  void set_fast(bool fast) { fast_math = fast_functions = fast; }
  void set_mode(MTLMathMode mode) { fast_math = mode != MTLMathModeSafe; }
  void set_functions(MTLMathFloatingPointFunctions functions) {
    fast_functions = functions != MTLMathFloatingPointFunctionsPrecise;
  }
  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"setLanguageVersion:", method<&CompileOptions::set_version>()},
        {"setFastMathEnabled:", method<&CompileOptions::set_fast>()},
        {"setMathMode:", method<&CompileOptions::set_mode>()},
        {"setMathFloatingPointFunctions:", method<&CompileOptions::set_functions>()}};
    if (value("old_system") != 0 && selector.starts_with("setMath")) return nullptr;
    return find_in(methods, selector);
  }
  NSUInteger version = 0;
  bool fast_math = true;
  bool fast_functions = true;
};

// Serves as a function too.
struct Pipeline : Object {
  explicit Pipeline(const Kernel& compiled) : kernel(&compiled) {}
  size_t width() { return kLanes; }
  size_t most_threads() { return setting_or("most_threads", kMostThreads); }
  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"threadExecutionWidth", method<&Pipeline::width>()},
        {"maxTotalThreadsPerThreadgroup", method<&Pipeline::most_threads>()}};
    return find_in(methods, selector);
  }
  const Kernel* kernel;
};

int64_t& runs_of(const Kernel& kernel) {
  return value(("ran " + std::string(kernel.name)).c_str());
}

struct Library : Object {
  explicit Library(const Kernel* table) : kernels(table) {}
  Object* names() const {
    auto* array = new Array;
    for (const Kernel* kernel = kernels; kernel->name != nullptr; ++kernel) {
      array->elements.emplace_back(autorelease(new String(kernel->name)));
    }
    return autorelease(array);
  }
  Object* function(String* name) const {
    for (const Kernel* kernel = kernels; kernel->name != nullptr; ++kernel) {
      if (name->text == kernel->name) return new Pipeline(*kernel);
    }
    return nullptr;
  }
  Method find(std::string_view selector) const override {
    static const Methods methods = {{"functionNames", method<&Library::names>()},
                                    {"newFunctionWithName:", method<&Library::function>()}};
    return find_in(methods, selector);
  }
  const Kernel* kernels;
};

// The folder caches libraries by their source, and has a program `compile` that makes one.
const Kernel* compile(const std::string& source, std::string& log) {
  const char* folder = std::getenv("KAPITSA_EMULATION_SHADERS");
  check(folder != nullptr, "KAPITSA_EMULATION_SHADERS is not set");
  std::string stem = std::string(folder) + "/" + std::to_string(std::hash<std::string>()(source));
  if (::access((stem + ".so").c_str(), F_OK) != 0) {
    std::ofstream(stem + ".metal") << source;
    std::string program = std::string(folder) + "/compile";
    char* const arguments[] = {program.data(), stem.data(), nullptr};
    pid_t child = 0;
    check(::posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments, environ) == 0,
          "the shader compiler cannot be started");
    ::waitpid(child, nullptr, 0);
  }
  if (void* library = ::dlopen((stem + ".so").c_str(), RTLD_NOW)) {
    return static_cast<const Kernel*>(::dlsym(library, "emulated_kernels"));
  }
  std::ifstream file(stem + ".log");
  log = std::string(std::istreambuf_iterator<char>(file), {}) + ::dlerror();
  return nullptr;
}

struct Encoder : Object {
  struct Dispatch {
    const Kernel* kernel = nullptr;
    std::vector<char> arguments;
    MTLSize groups = {};
    int threads = 0;
  };

  ~Encoder() override { check(ended, "an encoder was released without endEncoding"); }

  void check_open() const { check(!ended, "the encoder has ended"); }
  void set_pipeline(Pipeline* chosen) {
    check_open();
    check(chosen != nullptr, "the pipeline is nil");
    pipeline = Strong(chosen);
  }
  void set_bytes(const char* bytes, size_t length, size_t index) {
    check_open();
    check(length <= kMostInlineBytes, "setBytes takes at most 4 KB");
    check(index == 0, "no kernel has that buffer index");
    arguments = std::vector<char>(bytes, bytes + length);
  }
  void use(Buffer* buffer, MTLResourceUsage usage) {
    check_open();
    check(buffer != nullptr, "the resource is nil");
    resources.emplace_back(Strong(buffer), usage);
  }
  void dispatch(MTLSize groups, MTLSize threads) {
    check_open();
    check(pipeline.get() != nullptr && !arguments.empty(), "a pipeline or a binding is missing");
    check(groups.width * groups.height * groups.depth > 0, "the grid is empty");
    check(threads.width <= pipeline->most_threads(), "too many threads in a threadgroup");
    check(threads.width > 0 && threads.width % kLanes == 0 && threads.height * threads.depth == 1,
          "the emulation runs only rows of whole simdgroups");
    dispatches.push_back({pipeline->kernel, arguments, groups, static_cast<int>(threads.width)});
    ++value("dispatches");
    if (runs_of(*pipeline->kernel)++ == 0) --value("unused_kernels");
  }
  void end() {
    check_open();
    ended = true;
  }
  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"setComputePipelineState:", method<&Encoder::set_pipeline>()},
        {"setBytes:length:atIndex:", method<&Encoder::set_bytes>()},
        {"useResource:usage:", method<&Encoder::use>()},
        {"dispatchThreadgroups:threadsPerThreadgroup:", method<&Encoder::dispatch>()},
        {"endEncoding", method<&Encoder::end>()}};
    return find_in(methods, selector);
  }

  // A failed command buffer stops half way.
  void run(const ResidencySet* wired, bool failing) {
    std::map<Buffer*, MTLResourceUsage> usages;
    for (const auto& [buffer, usage] : resources) {
      usages[buffer.get()] |= usage;
      if (wired == nullptr || !wired->requested || !wired->members.contains(buffer.get())) {
        ++value("unwired");
      }
    }
    if (value("dry") != 0) return;
    for (Buffer* buffer : Buffer::all) buffer->allow(usages[buffer]);
    if (failing) dispatches.resize(dispatches.size() / 2);
    for (const Dispatch& next : dispatches) {
      run_kernel(*next.kernel, next.arguments.data(), next.groups, next.threads);
      end_dispatch();
    }
  }

  Strong<Pipeline> pipeline;
  std::vector<char> arguments;
  std::vector<std::pair<Strong<Buffer>, MTLResourceUsage>> resources;
  std::vector<Dispatch> dispatches;
  bool ended = false;
};

struct Commands;

struct Queue : Object {
  Object* commands();
  void add_set(ResidencySet* set) { wired = Strong(set); }
  void run_oldest();
  Method find(std::string_view selector) const override {
    static const Methods methods = {{"commandBuffer", method<&Queue::commands>()},
                                    {"addResidencySet:", method<&Queue::add_set>()}};
    return find_in(methods, selector);
  }
  Strong<ResidencySet> wired;
  std::deque<Strong<Commands>> in_flight;
};

struct Commands : Object {
  explicit Commands(Queue* owner) : queue(owner) {}

  Object* new_encoder() {
    check(encoder.get() == nullptr, "the emulation has one encoder for each command buffer");
    if (fails_now("failing_encoder")) return nullptr;
    encoder = Strong(static_cast<Encoder*>(autorelease(new Encoder)));
    return encoder.get();
  }
  void commit() {
    check(state == MTLCommandBufferStatusNotEnqueued, "a command buffer was committed twice");
    check(encoder.get() != nullptr && encoder->ended, "a commit came before endEncoding");
    state = MTLCommandBufferStatusCommitted;
    ++value("command_buffers");
    queue->in_flight.emplace_back(this);
    if (value("eager") != 0) queue->run_oldest();
  }
  void wait() const {
    check(state != MTLCommandBufferStatusNotEnqueued, "a wait without a commit never returns");
    std::this_thread::sleep_for(std::chrono::milliseconds(value("delay_ms")));
    while (state == MTLCommandBufferStatusCommitted) queue->run_oldest();
    ++value("waits");
  }
  void run() {
    const std::scoped_lock lock(the_gpu);
    const bool failing = fails_now("failing_commands");
    started = seconds();
    encoder->run(queue->wired.get(), failing);
    std::this_thread::sleep_for(std::chrono::milliseconds(value("slow_ms")));
    ended = seconds();
    state = failing ? MTLCommandBufferStatusError : MTLCommandBufferStatusCompleted;
  }
  MTLCommandBufferStatus status() const { return state; }
  Object* error() const {
    return state == MTLCommandBufferStatusError ? make_error("Impacting Interactivity") : nullptr;
  }
  double start_time() const { return started; }
  double end_time() const { return ended; }
  Method find(std::string_view selector) const override {
    static const Methods methods = {{"computeCommandEncoder", method<&Commands::new_encoder>()},
                                    {"commit", method<&Commands::commit>()},
                                    {"waitUntilCompleted", method<&Commands::wait>()},
                                    {"status", method<&Commands::status>()},
                                    {"error", method<&Commands::error>()},
                                    {"GPUStartTime", method<&Commands::start_time>()},
                                    {"GPUEndTime", method<&Commands::end_time>()}};
    return find_in(methods, selector);
  }

  Strong<Queue> queue;
  Strong<Encoder> encoder;
  MTLCommandBufferStatus state = MTLCommandBufferStatusNotEnqueued;
  double started = 0;
  double ended = 0;
};

Object* Queue::commands() {
  if (in_flight.size() == kMostInFlight) run_oldest();
  return autorelease(new Commands(this));
}

void Queue::run_oldest() {
  in_flight.front()->run();
  in_flight.pop_front();
}

struct Device : Object {
  Object* name() { return autorelease(new String("Emulated GPU")); }
  bool unified() { return true; }
  size_t longest_buffer() { return setting_or("longest_buffer", size_t{4} << 30); }
  size_t working_set() { return setting_or("working_set", size_t{64} << 30); }
  Object* queue() { return new Queue; }
  Object* residency_set(Object* /*descriptor*/, Object** /*error*/) { return new ResidencySet; }

  bool may_make(size_t length, MTLResourceOptions options) {
    check(options == MTLResourceStorageModeShared, "the host cannot address that storage");
    check(length > 0 && length <= longest_buffer(), "a buffer is empty or too long");
    return !fails_now("failing_buffer");
  }
  Object* buffer(size_t length, MTLResourceOptions options) {
    if (!may_make(length, options)) return nullptr;
    const size_t mapped = (length + kPage - 1) / kPage * kPage;
    void* pages = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
    return pages != MAP_FAILED ? new Buffer(pages, length, false) : nullptr;
  }
  Object* shared_buffer(void* pages, size_t length, MTLResourceOptions options, void* deallocator) {
    check(reinterpret_cast<uintptr_t>(pages) % kPage == 0 && length % kPage == 0,
          "memory that is not copied must be whole pages of 16 KiB");
    check(deallocator == nullptr, "the emulation has no blocks");
    if (!may_make(length, options)) return nullptr;
    value("shared_bytes") += static_cast<int64_t>(length);
    return new Buffer(pages, length, true);
  }

  Object* library(String* source, CompileOptions* options, Object** error) {
    check(options != nullptr && options->version == MTLLanguageVersion3_1, "no language version");
    check(!options->fast_math && !options->fast_functions, "fast math is on");
    const char* damage = fails_now("failing_library") ? "\nan injected mistake\n" : "";
    std::string log;
    const Kernel* kernels = compile(source->text + damage, log);
    if (kernels != nullptr) return new Library(kernels);
    *error = make_error(log);
    return nullptr;
  }
  Object* pipeline(Pipeline* function, Object** error) {
    const Kernel& kernel = *function->kernel;
    if (kernel.threadgroup_bytes > kMostThreadgroupBytes || fails_now("failing_pipeline")) {
      *error = make_error("Threadgroup memory size exceeds the maximum");
      return nullptr;
    }
    static std::set<const Kernel*> known;
    if (known.insert(&kernel).second) ++value("unused_kernels");
    return new Pipeline(kernel);
  }

  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"name", method<&Device::name>()},
        {"hasUnifiedMemory", method<&Device::unified>()},
        {"maxBufferLength", method<&Device::longest_buffer>()},
        {"recommendedMaxWorkingSetSize", method<&Device::working_set>()},
        {"newCommandQueue", method<&Device::queue>()},
        {"newBufferWithLength:options:", method<&Device::buffer>()},
        {"newBufferWithBytesNoCopy:length:options:deallocator:", method<&Device::shared_buffer>()},
        {"newLibraryWithSource:options:error:", method<&Device::library>()},
        {"newComputePipelineStateWithFunction:error:", method<&Device::pipeline>()},
        {"newResidencySetWithDescriptor:error:", method<&Device::residency_set>()}};
    if (value("old_system") != 0 && selector.starts_with("newResidency")) return nullptr;
    return find_in(methods, selector);
  }
};

}  // namespace

// NOLINTBEGIN(bugprone-throwing-static-initialization): the lambdas are not called here
EMULATED_CLASS(MTLCompileOptions, "new", []() -> Object* { return new CompileOptions; })
EMULATED_CLASS(MTLResidencySetDescriptor, "new", [] { return new Object; })
// NOLINTEND(bugprone-throwing-static-initialization)

extern "C" Object* MTLCreateSystemDefaultDevice() {
  return value("no_device") + value("no_default_device") != 0 ? nullptr : new Device;
}

extern "C" Object* MTLCopyAllDevices() {
  auto* devices = new Array;
  if (value("no_device") == 0) devices->elements.emplace_back(autorelease(new Device));
  return devices;
}

}  // namespace emulation
