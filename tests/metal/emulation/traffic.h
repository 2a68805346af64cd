// Counts what kernels read. Only shaders that were compiled with --metered report their loads.
#pragma once

#include <cstddef>

namespace emulation {

// The GPU's views of the buffers. Loads from anywhere else are a thread's or threadgroup's own.
void meter_buffer(const void* start, size_t length);
void forget_buffer(const void* start);

// These add to the counts of controls.h.
void end_threadgroup();
void end_dispatch();

}  // namespace emulation
