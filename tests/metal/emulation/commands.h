// Queues, their command buffers, and the encoders that record dispatches in them.
#pragma once

#include "objects.h"

namespace emulation {

Object* new_queue();

}  // namespace emulation
