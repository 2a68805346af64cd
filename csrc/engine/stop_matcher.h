#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kapitsa {

// Passes a reply's bytes on, holding back any that may turn out to begin a stop string.
class StopMatcher {
 public:
  explicit StopMatcher(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  // Appends to `out` what is now safe. Returns true if a stop string is complete; it and whatever
  // follows it are dropped.
  bool feed(std::string_view bytes, std::string& out);

  const std::string& matched() const { return matched_; }

  // The reply has ended some other way, so what was held back is text after all.
  void flush(std::string& out);

 private:
  std::vector<std::string> stops_;
  std::string held_;
  std::string matched_;
};

}  // namespace kapitsa
