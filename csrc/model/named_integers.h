#pragma once

#include <map>
#include <string>
#include <string_view>

namespace kapitsa {

// The settings of a native file: lines of "name=value". Each is checked as it is taken.
class NamedIntegers {
 public:
  explicit NamedIntegers(std::string_view text);

  int take(const std::string& name, int least, int most, int if_absent = 0);
  void check_none_left() const;

 private:
  std::map<std::string, int> values_;
};

}  // namespace kapitsa
