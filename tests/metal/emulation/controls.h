// How tests steer and watch the stand-in. Python reaches emulation_value through ctypes.
//
// Settings, all 0 at first. One that counts down fails that call, where 1 is the next.
//   reversed          runs threadgroups, simdgroups and lanes from the last to the first
//   eager             runs a command buffer when it is committed, and not as late as possible
//   dry               checks and counts dispatches without running them
//   no_device, no_default_device, old_system (macOS 14), silent_errors (no NSError)
//   family            the GPU's latest, such as 6 for Apple6; by default 7
//   most_threads, longest_buffer, working_set
//   delay_ms, slow_ms before the GPU starts, and while it runs
//   failing_library, failing_pipeline, failing_buffer, failing_encoder, failing_commands
//   watched_length    see watched_bytes
//   broken_<kernel>   its pipeline can never be made
//   backward_products a matrix product sums from its last term to its first
//   product_us, fma_us   if either is set, a command buffer's time is not measured. It is this
//                     much for each matrix product, and for each of scalar_fmas.
//
// Counts, which only grow unless they say "live".
//   barriers          runs of dispatches that wait for those before them
//   pipelines, residency_requests
//   dispatches, command_buffers, waits, buffers, live_objects, live_buffers
//   shared_bytes      in buffers that were not copied
//   unwired           buffers that were used outside the residency set
//   ran <kernel>, compiled <variant>
//   matrix_products
//   threadgroups      of product kernels
//   idle_threadgroups those of them that ended before any operation across lanes
//   working_simdgroups   those that made a matrix product
//   scalar_fmas       with metered shaders
//   instructions      with counted shaders, over all threads
//   bytes_read        with metered shaders: in the distinct 64-byte lines of each dispatch
//   watched_bytes     with metered shaders: in every single load from buffers of watched_length
//   watched_loads, watched_lines   the same loads, a simdgroup at a time, and the lines they touch
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {
// A setting or a count. It starts as the environment variable KAPITSA_EMULATION_<name>, or 0.
int64_t* emulation_value(const char* name);
}

namespace emulation {

inline int64_t& value(const char* name) { return *emulation_value(name); }

// Misuse that Metal would abort on, or whose outcome it leaves undefined.
[[noreturn]] void violation(const char* what, const char* detail = "");

inline void check(bool condition, const char* what) {
  if (!condition) violation(what);
}

inline bool fails_now(const char* countdown) {
  return value(countdown) != 0 && --value(countdown) == 0;
}

inline size_t setting_or(const char* name, size_t usual) {
  return value(name) > 0 ? value(name) : usual;
}

}  // namespace emulation
