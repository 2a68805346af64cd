// What the rig offers beyond backend/metal/driver.h.
#pragma once

#include <cstddef>

namespace kapitsa::rig {

// For timing. From now on, a buffer of at least this size lies in the card's own memory, where all
// its bytes start as `fill`. The host gets other memory, which no kernel sees.
void put_on_card(size_t least_bytes, std::byte fill);

// Bytes a second, from the card's memory clock and the width of its bus.
double rated_bandwidth();

}  // namespace kapitsa::rig
