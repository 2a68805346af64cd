// One threadgroup runs at a time, and within it one simdgroup, up to its next threadgroup barrier.
// So a missing barrier shows in one order or the other. A lane runs alone up to its next collective
// operation, where it leaves its operands and passes control on to the next lane.
#include "gpu.h"

#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstring>
#include <string>

#include "controls.h"
#include "traffic.h"

// Saves the callee's registers on this stack, and goes on with those on another.
extern "C" void switch_fiber(void** save, void* resume);
asm(R"(
  .text
  .hidden switch_fiber
  .globl switch_fiber
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emulation {
namespace {

using Float2 = float __attribute__((ext_vector_type(2)));
using Row = float __attribute__((ext_vector_type(8)));

constexpr size_t kStackBytes = (64 << 10) + 320;  // the odd part spreads stacks over cache sets
constexpr int kSavedRegisters = 6;

enum class Stop : uint8_t { kCollective, kProduct, kBarrier, kDone };

struct Place {
  Stop stop;
  int site;
  bool operator==(const Place&) const = default;
};

struct Gpu {
  const Kernel* kernel;
  const void* arguments;
  Uint3 group;
  int simd;
  int lane;
  int step;  // from one lane to the next
  void* scheduler;
  std::array<void*, kMostThreads> fibers;
  Place place;  // where the lanes so far have stopped

  // Lanes deposit, the scheduler works out the results, and then lanes read them.
  std::array<uint32_t, kLanes> words, results;
  std::array<Row, 8> left, right, sums, products;

  bool backward;
  int64_t product_count, exchange_count, fma_count, instructions;  // in this dispatch
  uint32_t working;  // a bit for each simdgroup of this threadgroup
} gpu;

int first_lane() { return gpu.step > 0 ? 0 : kLanes - 1; }
void*& fiber() { return gpu.fibers[gpu.simd * kLanes + gpu.lane]; }

[[noreturn]] void diverged(const char* who, Place a, Place b) {
  const auto describe = [](Place place) {
    return place.stop == Stop::kDone ? "the end" : "line " + std::to_string(place.site);
  };
  violation(who, (" of " + std::string(gpu.kernel->name) + " diverged: some stopped at " +
                  describe(a) + " and some at " + describe(b))
                     .c_str());
}

void stop_at(Place place) {
  if (gpu.lane != first_lane() && place != gpu.place) diverged("the lanes", gpu.place, place);
  gpu.place = place;
  void** own = &fiber();
  gpu.lane += gpu.step;
  switch_fiber(own, gpu.lane >= 0 && gpu.lane < kLanes ? fiber() : gpu.scheduler);
}

void run_thread() {
  gpu.kernel->function(gpu.arguments, gpu.group, gpu.simd, gpu.lane);
  stop_at({Stop::kDone, 0});
}

void multiply() {
  for (int row = 0; row < 8; ++row) {
    Row sum = gpu.sums[row];
    for (int turn = 0; turn < 8; ++turn) {
      const int k = gpu.backward ? 7 - turn : turn;
      const Row factor = gpu.left[row][k];
      sum = __builtin_elementwise_fma(factor, gpu.right[k], sum);
    }
    gpu.products[row] = sum;
  }
}

Place run_simdgroup(int simd) {
  gpu.simd = simd;
  while (true) {
    gpu.lane = first_lane();
    switch_fiber(&gpu.scheduler, fiber());
    if (gpu.place.stop == Stop::kProduct) {
      multiply();
      ++gpu.product_count;
      gpu.working |= 1U << simd;
    } else if (gpu.place.stop == Stop::kCollective) {
      gpu.results = gpu.words;
      ++gpu.exchange_count;
    } else {
      return gpu.place;
    }
  }
}

void start_fibers(int threads) {
  static auto* const stacks = static_cast<std::byte*>(::mmap(
      nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
  for (int thread = 0; thread < threads; ++thread) {
    // As if run_thread had been called from address 0, which ends a stack trace.
    auto** top = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(&run_thread);
    gpu.fibers[thread] = static_cast<void*>(top - 2 - kSavedRegisters);
  }
}

void run_threadgroup(int threads) {
  if (gpu.kernel->threadgroup_bytes > 0) {
    std::memset(gpu.kernel->threadgroup_memory, 0xFF, gpu.kernel->threadgroup_bytes);  // NaNs
  }
  start_fibers(threads);
  const int simdgroups = threads / kLanes;
  Place first = {};
  do {
    for (int turn = 0; turn < simdgroups; ++turn) {
      const Place place = run_simdgroup(gpu.step > 0 ? turn : simdgroups - 1 - turn);
      if (turn == 0) first = place;
      if (place != first) diverged("the simdgroups", first, place);
    }
  } while (first.stop != Stop::kDone);
}

// The layout behind thread_elements(), on which MLX and llama.cpp agree: with lane bits b4 to b0,
// the row is 4 b4 + 2 b2 + b1 and the first column 4 b3 + 2 b0.
float* elements_of(std::array<Row, 8>& matrix, int lane) {
  const int row = 4 * (lane / 16) + 2 * (lane / 4 % 2) + lane / 2 % 2;
  return reinterpret_cast<float*>(&matrix[row]) + 4 * (lane / 8 % 2) + 2 * (lane % 2);
}

}  // namespace

int current_thread() { return gpu.simd * kLanes + gpu.lane; }

void run_kernel(const Kernel& kernel, const void* arguments, MTLSize groups, int threads) {
  gpu.kernel = &kernel;
  gpu.arguments = arguments;
  gpu.step = value("reversed") != 0 ? -1 : 1;
  gpu.backward = value("backward_products") != 0;
  gpu.product_count = gpu.exchange_count = gpu.fma_count = gpu.instructions = 0;
  const bool product = std::string_view(kernel.name).starts_with("product_");
  int64_t& idle = value("idle_threadgroups");
  int64_t& working = value("working_simdgroups");
  const size_t count = groups.width * groups.height * groups.depth;
  for (size_t turn = 0; turn < count; ++turn) {
    const size_t index = gpu.step > 0 ? turn : count - 1 - turn;
    gpu.group.x = index % groups.width;
    gpu.group.y = index / groups.width % groups.height;
    gpu.group.z = index / groups.width / groups.height;
    const int64_t before = gpu.product_count + gpu.exchange_count;
    gpu.working = 0;
    run_threadgroup(threads);
    end_threadgroup();
    idle += product && gpu.product_count + gpu.exchange_count == before ? 1 : 0;
    working += std::popcount(gpu.working);
  }
  value("threadgroups") += product ? static_cast<int64_t>(count) : 0;
  value("matrix_products") += gpu.product_count;
  value("scalar_fmas") += gpu.fma_count;
  value("instructions") += gpu.instructions;
}

extern "C" {

const uint32_t* emulated_exchange(uint32_t value, int site) {
  gpu.words[gpu.lane] = value;
  stop_at({Stop::kCollective, site});
  return gpu.results.data();
}

Float2 emulated_multiply(Float2 left, Float2 right, Float2 sums, int site) {
  const int lane = gpu.lane;
  std::memcpy(elements_of(gpu.left, lane), &left, sizeof left);
  std::memcpy(elements_of(gpu.right, lane), &right, sizeof right);
  std::memcpy(elements_of(gpu.sums, lane), &sums, sizeof sums);
  stop_at({Stop::kProduct, site});
  std::memcpy(&sums, elements_of(gpu.products, lane), sizeof sums);
  return sums;
}

void emulated_threadgroup_barrier(int site) { stop_at({Stop::kBarrier, site}); }
int emulated_lane() { return gpu.lane; }
void emulated_count_fma() { ++gpu.fma_count; }
void emulated_count_instructions(int count) { gpu.instructions += count; }
}

}  // namespace emulation
