// A constraint written in Python. Rounds run without the GIL, so each call into Python takes it.
#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/bindings.h"

namespace kapitsa::bindings {
namespace {

class PythonConstraint final : public Constraint {
 public:
  explicit PythonConstraint(py::object object)
      : looks_ahead_(py::hasattr(object, "look_ahead")), object_(share(std::move(object))) {}

  bool mask(std::span<uint32_t> allowed) override {
    const WithGil gil;
    const py::object words = object_->attr("mask")();
    if (words.is_none()) return false;
    const auto bytes = words.cast<std::string_view>();
    std::memcpy(allowed.data(), bytes.data(), std::min(bytes.size(), allowed.size_bytes()));
    return true;
  }

  void advance(Token token) override {
    const WithGil gil;
    object_->attr("advance")(token);
  }

  std::vector<Continuation> look_ahead(const std::vector<std::vector<Token>>& paths) override {
    if (!looks_ahead_) return {};
    const WithGil gil;
    return object_->attr("look_ahead")(paths).cast<std::vector<Continuation>>();
  }

  void expect(const std::vector<std::vector<Token>>& favourites) override {
    if (!looks_ahead_) return;
    const WithGil gil;
    object_->attr("expect")(favourites);
  }

 private:
  bool looks_ahead_;  // a grammar does, and a user's constraint does not
  std::shared_ptr<py::object> object_;
};

}  // namespace

std::shared_ptr<Constraint> make_python_constraint(py::object object) {
  return std::make_shared<PythonConstraint>(std::move(object));
}

}  // namespace kapitsa::bindings
