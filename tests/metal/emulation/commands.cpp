#include "commands.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>

#include "buffers.h"
#include "libraries.h"
#include "traffic.h"

namespace emulation {
namespace {

constexpr size_t kMostInlineBytes = 4 << 10;
constexpr size_t kMostInFlight = 64;

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t& runs_of(const Kernel& kernel) {
  return value(("ran " + std::string(kernel.name)).c_str());
}

struct Encoder : Object {
  struct Dispatch {
    const Kernel* kernel = nullptr;
    std::vector<char> arguments;
    MTLSize groups = {};
    int threads = 0;
    int wave = 0;  // the barriers before it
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
    dispatches.push_back(
        {pipeline->kernel, arguments, groups, static_cast<int>(threads.width), barriers});
    ++value("dispatches");
    ++runs_of(*pipeline->kernel);
  }
  void barrier(MTLBarrierScope scope) {
    check_open();
    check(scope == MTLBarrierScopeBuffers, "the barrier leaves out buffers");
    ++barriers;
  }
  void end() {
    check_open();
    value("barriers") += barriers + 1;
    ended = true;
  }
  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"setComputePipelineState:", method<&Encoder::set_pipeline>()},
        {"setBytes:length:atIndex:", method<&Encoder::set_bytes>()},
        {"useResource:usage:", method<&Encoder::use>()},
        {"dispatchThreadgroups:threadsPerThreadgroup:", method<&Encoder::dispatch>()},
        {"memoryBarrierWithScope:", method<&Encoder::barrier>()},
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
    // Between barriers there is no order, and the one that shows a missing barrier is the default.
    for (auto first = dispatches.begin(); value("reversed") == 0 && first != dispatches.end();) {
      const auto end =
          std::ranges::upper_bound(first, dispatches.end(), first->wave, {}, &Dispatch::wave);
      std::reverse(std::exchange(first, end), end);
    }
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
  int barriers = 0;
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

  Object* new_encoder(MTLDispatchType type) {
    check(type == MTLDispatchTypeConcurrent, "the emulation has only concurrent encoders");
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
    const auto modelled_us = [] {
      return value("matrix_products") * value("product_us") +
             value("scalar_fmas") * value("fma_us");
    };
    const int64_t before = modelled_us();
    started = seconds();
    encoder->run(queue->wired.get(), failing);
    std::this_thread::sleep_for(std::chrono::milliseconds(value("slow_ms")));
    ended = seconds();
    if (value("product_us") + value("fma_us") > 0) {
      started = 0;
      ended = static_cast<double>(modelled_us() - before + 1000 * value("slow_ms")) / 1e6;
    }
    state = failing ? MTLCommandBufferStatusError : MTLCommandBufferStatusCompleted;
  }
  MTLCommandBufferStatus status() const { return state; }
  Object* error() const {
    return state == MTLCommandBufferStatusError ? make_error("Impacting Interactivity") : nullptr;
  }
  double start_time() const { return started; }
  double end_time() const { return ended; }
  Method find(std::string_view selector) const override {
    static const Methods methods = {
        {"computeCommandEncoderWithDispatchType:", method<&Commands::new_encoder>()},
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

}  // namespace

Object* new_queue() { return new Queue; }

}  // namespace emulation
