// Records dispatches, in order, into command buffers.
//
// Kernels reach memory by address, so Metal cannot see what they use. Turning a pointer into an
// address therefore names its buffer, and each dispatch declares what its operation has named. A
// declared buffer is held until finish(), so its owner may let go of it at any time.
//
// A name also says which bytes may be read or written. A dispatch joins the earliest wave after all
// that it conflicts with, and barriers stand only between waves.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "backend/metal/device.h"
#include "backend/metal/metal_backend.h"
#include "metal/arguments.h"

namespace kapitsa::metal {

using shader::Pointer;

constexpr int64_t groups_for_threads(int64_t count) { return ceil_div(count, shader::kThreads); }
constexpr int64_t groups_for_simdgroups(int64_t count) {
  return ceil_div(count, shader::kSimdgroups);
}
inline Grid thread_for_each(Rows rows) { return {groups_for_threads(rows.width), rows.count}; }

class Stream {
 public:
  Stream(std::shared_ptr<Device> device, Limits limits);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Device& device() const { return *device_; }
  const Limits& limits() const { return limits_; }

  // Starts an operation. The last one's names and scratch memory lapse.
  void begin();

  // Throws unless the bytes lie in one buffer.
  Allocation& holder_of(const void* start, size_t bytes) const;
  void name(Allocation& allocation) {  // all of it, for writing
    named_.push_back({&allocation, allocation.host, allocation.host + allocation.size, true});
  }
  void hold(Allocation& allocation) { held_.push_back(allocation.shared_from_this()); }

  template <typename T>
  Pointer<T> pointer(T* start, size_t count = 1) {
    return {address_of(start, count * sizeof(T), !std::is_const_v<T>)};
  }
  // For rows that the operation only reads.
  shader::RowsView input(Rows rows) {
    return {{pointer<const float>(rows.data, static_cast<size_t>(rows.count) * rows.width).address},
            rows.count,
            rows.width};
  }
  shader::RowsView view(Rows rows) {
    return {pointer(rows.data, static_cast<size_t>(rows.count) * rows.width), rows.count,
            rows.width};
  }

  // Memory for the host to fill. It lasts until finish().
  template <typename T>
  std::span<T> staging(size_t count) {
    return {reinterpret_cast<T*>(take(staging_, count * sizeof(T))), count};
  }
  template <typename T>
  Pointer<const T> upload(std::span<const T> values) {
    const std::span<T> copy = staging<T>(values.size());
    std::copy(values.begin(), values.end(), copy.begin());
    return pointer<const T>(copy.data(), copy.size());
  }

  // Memory for this operation's kernels alone.
  template <typename T>
  T* scratch_memory(size_t count) {
    return reinterpret_cast<T*>(take(scratch_, count * sizeof(T)));
  }
  template <typename T>
  Pointer<T> scratch(size_t count) {
    return pointer(scratch_memory<T>(count), count);
  }
  shader::RowsView scratch_rows(int count, int width) {
    return {scratch<float>(static_cast<size_t>(count) * width), count, width};
  }

  // `work` is in multiply-adds, for the kernels that can take long.
  template <typename Arguments>
  void dispatch(std::string_view kernel, const Arguments& arguments, Grid grid, int64_t work = 0) {
    static_assert(sizeof arguments <= 4096, "the limit of setBytes");
    encode(kernel, std::as_bytes(std::span(&arguments, 1)), grid, work);
  }

  // Each name must cover whole rows, as many as `step.out` has, unless nothing writes to it. The
  // step shares a dispatch with earlier steps, if each row needs only the same row of theirs.
  void add_row_step(const shader::RowStep& step);

  // A failed command buffer may have held any sequence's commit, so nothing in the caches can be
  // trusted afterwards, and every later call throws too.
  void finish();

  // If it fails, what is recorded has run: it cannot disturb whatever the caller does next.
  Buffer allocate(size_t bytes);

  bool failed() const { return failed_; }  // any thread may ask
  double queued_ms() const { return queued_ms_; }
  double gpu_ms() const { return gpu_ms_; }  // of all finished work
  uint64_t waits() const { return waits_; }

 private:
  struct Arena {
    Buffer memory;
    size_t size = 0;
    size_t used = 0;
  };

  struct Access {
    Allocation* allocation;
    const std::byte* start;
    const std::byte* end;
    bool written;
  };
  struct Dispatch {
    const Kernel* kernel;
    std::vector<std::byte> arguments;
    Grid grid;
    std::vector<Access> accesses;
    bool row_steps;
  };
  using Wave = std::vector<Dispatch>;

  bool conflicts_with(const Dispatch& dispatch, bool except_same_rows = false) const;
  size_t first_free_wave() const;
  Dispatch* row_steps_to_join(int rows);
  bool due_for_commit() const;
  uint64_t address_of(const void* start, size_t bytes, bool written);
  std::byte* take(Arena& arena, size_t bytes);
  void encode(std::string_view kernel, std::span<const std::byte> arguments, Grid grid,
              int64_t work);
  void open_encoder();
  void declare_named();
  void commit();
  void drain();
  void check_health() const;

  std::shared_ptr<Device> device_;
  Limits limits_;
  Queue queue_;
  Arena staging_;
  Arena scratch_;
  std::vector<Access> named_;
  std::vector<Wave> waves_;  // of the open command buffer
  std::vector<std::shared_ptr<void>> held_;
  uint64_t encoder_number_ = 0;  // of the open command buffer, or 0
  bool committed_ = false;       // anything, since the last wait
  int dispatches_ = 0;           // these two count the open command buffer
  int64_t work_ = 0;
  uint64_t waits_ = 0;
  double queued_ms_ = 0;
  double gpu_ms_ = 0;
  std::string failure_;
  std::atomic<bool> failed_ = false;
};

}  // namespace kapitsa::metal
