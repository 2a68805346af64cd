#include <tuple>
#include <utility>
#include <vector>

#include "base/check.h"
#include "bindings/bindings.h"
#include "kflash/budget.h"
#include "kflash/guesses.h"
#include "kflash/tree.h"

namespace kapitsa::bindings {
namespace {

template <typename T>
auto column(T (KfTree::*field)[kMaxTreeRows]) {
  return [field](const KfTree& tree) { return std::vector(tree.*field, tree.*field + tree.rows); };
}

void bind_tree(py::module_& module) {
  py::class_<KfTree>(module, "Tree")
      .def(py::init([](const std::vector<Token>& tokens, const std::vector<int>& parents) {
        return make_tree(tokens, parents);
      }))
      .def_property_readonly("tokens", column(&KfTree::token))
      .def_property_readonly("parents", column(&KfTree::parent))
      .def_property_readonly("depths", column(&KfTree::depth))
      .def_property_readonly("masks", column(&KfTree::mask));

  module.def("kf_accept", [](const KfTree& tree, const std::vector<Token>& choices) {
    require(std::ssize(choices) == tree.rows, "the tree has ", tree.rows, " rows, but there are ",
            choices.size(), " choices");
    const KfPath path = kf_accept(tree, [&](int row) { return choices[row]; });
    return std::pair(std::vector(path.row, path.row + path.length), path.next);
  });
}

int best_rows(const std::vector<std::tuple<int, double, double>>& sizes,
              std::optional<double> rate) {
  require(!sizes.empty(), "best_rows needs at least one size");
  std::vector<TreeOption> options;
  options.reserve(sizes.size());
  for (const auto& [rows, expected, cost] : sizes) options.push_back({rows, expected, cost});
  return KfBudget::best_of(options, rate).rows;
}

}  // namespace

void bind_kflash(py::module_& module) {
  bind_tree(module);
  py::class_<KfBudget>(module, "Budget")
      .def(py::init())
      .def_static("best_rows", best_rows)
      .def("set_rows",
           [](KfBudget& budget, const std::vector<int>& rows) { budget.set_rows(rows); })
      .def("set_wide", &KfBudget::set_wide)
      .def("allowed_rows",
           [](const KfBudget& budget) {
             return std::vector(budget.allowed_rows().begin(), budget.allowed_rows().end());
           })
      .def("calibrated",
           [](const KfBudget& budget, float raw, int depth) {
             require(raw >= 0 && raw <= 1, "a probability must be from 0 to 1, not ", raw);
             require(depth >= 1, "depth must be at least 1, not ", depth);
             return budget.acceptance().of(0)(raw, depth);
           })
      .def("cost_ms",
           [](const KfBudget& budget, int rows, int context) {
             require(rows >= 1 && rows <= kMaxTreeRows, "rows must be from 1 to ", kMaxTreeRows,
                     ", not ", rows);
             require(context >= 0, "context must not be negative, but is ", context);
             const CostModel& cost = budget.cost();
             return cost.measured() ? std::optional(cost(rows, context)) : std::nullopt;
           })
      .def("rate", &KfBudget::rate)
      .def("prune",
           [](KfBudget& budget, const KfTree& tree, std::vector<float> probabilities, int context) {
             const Guesses kept = prune(budget, {tree, std::move(probabilities)}, context);
             return std::pair(kept.tree, kept.probabilities);
           })
      .def("observe",
           [](KfBudget& budget, const KfTree& tree, std::vector<float> probabilities,
              const std::vector<int>& path, int context,
              double ms) { observe(budget, {tree, std::move(probabilities)}, path, context, ms); })
      .def("save", [](const KfBudget& budget) { return py::bytes(budget.save()); })
      .def("load", &KfBudget::load);
}

}  // namespace kapitsa::bindings
