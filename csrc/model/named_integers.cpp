#include "model/named_integers.h"

#include <algorithm>
#include <charconv>
#include <memory>

#include "base/check.h"

namespace kapitsa {

NamedIntegers::NamedIntegers(std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    const std::string_view name = line.substr(0, line.find('='));
    const std::string_view digits = line.substr(std::min(line.size(), name.size() + 1));
    const char* last = std::to_address(digits.end());
    const auto [stop, error] =
        std::from_chars(std::to_address(digits.begin()), last, values_[std::string(name)]);
    require(error == std::errc() && stop == last, "model setting ", name,
            " must be a whole number, not '", digits, "'");
  }
}

int NamedIntegers::take(const std::string& name, int least, int most, int if_absent) {
  const auto found = values_.extract(name);
  const int value = found.empty() ? if_absent : found.mapped();
  require(value >= least && value <= most, "model setting ", name, " must be from ", least, " to ",
          most, ", not ", value);
  return value;
}

void NamedIntegers::check_none_left() const {
  if (!values_.empty()) fail("unknown model setting '", values_.begin()->first, "'");
}

}  // namespace kapitsa
