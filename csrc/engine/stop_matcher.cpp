#include "engine/stop_matcher.h"

#include <algorithm>

namespace kapitsa {

bool StopMatcher::feed(std::string_view bytes, std::string& out) {
  held_.append(bytes);
  size_t first_match = std::string::npos;
  for (const std::string& stop : stops_) {
    if (const size_t match = held_.find(stop); match < first_match) {
      first_match = match;
      matched_ = stop;
    }
  }
  if (first_match != std::string::npos) {
    out.append(held_, 0, first_match);
    held_.clear();
    return true;
  }

  size_t safe = 0;
  const auto may_begin_here = [&](const std::string& stop) {
    return stop.starts_with(std::string_view(held_).substr(safe));
  };
  while (safe < held_.size() && std::ranges::none_of(stops_, may_begin_here)) ++safe;
  out.append(held_, 0, safe);
  held_.erase(0, safe);
  return false;
}

void StopMatcher::flush(std::string& out) {
  out.append(held_);
  held_.clear();
}

}  // namespace kapitsa
