#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <random>
#include <string_view>
#include <utility>

#include "base/mix.h"

namespace kapitsa {

// Which requests may gain from each other. All that outlives a request and derives from its text,
// in a cache or in a drafter, is kept under its scope's key and serves only that key. Otherwise a
// client could tell from counts or times what another has sent.
struct CacheScope {
  uint64_t key = 0;
  bool shared = true;  // if not, no other request has this key, so nothing is worth keeping

  // The key is as hard to guess as the salt. Without one it is 0.
  static CacheScope salted(std::string_view salt) {
    uint64_t key = 0;
    for (const char byte : salt) key = mix(key, static_cast<uint8_t>(byte));
    return {key};
  }

  static CacheScope alone() {
    std::random_device random;
    return {std::uniform_int_distribution<uint64_t>()(random), false};
  }
};

// One T for each of the scopes that were used last. A T lasts for as long as someone holds it.
template <typename T>
class PerScope {
 public:
  explicit PerScope(size_t most) : most_(most) {}

  // The arguments construct a T if the scope has none.
  template <typename... Arguments>
  std::shared_ptr<T> of(CacheScope scope, Arguments&&... arguments) {
    const auto found = std::ranges::find(items_, scope.key, &Item::first);
    if (found != items_.end()) {
      items_.splice(items_.begin(), items_, found);
      return found->second;
    }
    auto made = std::make_shared<T>(std::forward<Arguments>(arguments)...);
    if (scope.shared) items_.emplace_front(scope.key, made);
    if (items_.size() > most_) items_.pop_back();
    return made;
  }

 private:
  using Item = std::pair<uint64_t, std::shared_ptr<T>>;

  size_t most_;
  std::list<Item> items_;  // the most recently used first
};

}  // namespace kapitsa
