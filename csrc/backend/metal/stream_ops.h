#pragma once

#include "backend/metal/stream.h"
#include "backend/stream_ops.h"

namespace kapitsa::metal {

std::unique_ptr<StreamOps> make_stream_ops(Stream& stream);

}  // namespace kapitsa::metal
