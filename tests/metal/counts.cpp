// Prints what the kernels do at the shapes of real models, for test_counts.py. The arguments
// say which, after an optional type=NAME for the weights. A threadgroup's work does not depend on
// the number of outputs, so there are few.
#include <array>
#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "backend/metal/metal_backend.h"
#include "backend/metal/probe.h"
#include "controls.h"

namespace kapitsa::testing {
namespace {

using emulation::value;
using metal::Probe;

constexpr int kOutputs = 32;

class Meter {
 public:
  explicit Meter(Backend& backend) : backend_(backend) {}

  void run(const std::function<void()>& operation) {
    for (auto& [name, grown] : counts_) grown = -static_cast<double>(value(name.c_str()));
    operation();
    backend_.finish();
    for (auto& [name, grown] : counts_) grown += static_cast<double>(value(name.c_str()));
  }
  double operator[](const char* name) const { return counts_.at(name); }
  double multiply_adds() const { return 512 * (*this)["matrix_products"] + (*this)["scalar_fmas"]; }

 private:
  Backend& backend_;
  std::map<std::string, double> counts_ = {
      {"matrix_products", 0},   {"scalar_fmas", 0},        {"threadgroups", 0},
      {"idle_threadgroups", 0}, {"working_simdgroups", 0}, {"watched_loads", 0},
      {"watched_lines", 0},     {"watched_bytes", 0},      {"instructions", 0}};
};

void report(const std::string& name, double count) { std::cout << name << " = " << count << '\n'; }

// The 8B model has rows of 4,096 values.
void count_products(Probe& probe, Meter& meter, DType type) {
  constexpr int kWidth = 4096;
  const Matrix* matrix = probe.weights({type, kOutputs, kWidth});
  const auto project = [&](int rows) {
    const Rows in = probe.rows(rows, kWidth);
    const std::array out = {Projection{matrix, nullptr, probe.zeros(rows, kOutputs)}};
    value("watched_length") = int64_t{4} * rows * kWidth;
    meter.run([&] { probe.backend().project(in, out); });
    value("watched_length") = 0;
  };
  report("sizes offered", static_cast<double>(probe.backend().row_counts(false).counts.size()));
  project(1);
  report("multiply-adds, 1 row", meter.multiply_adds() / (kOutputs * kWidth));
  project(8);
  report("lines per load", meter["watched_lines"] / meter["watched_loads"]);
  project(32);
  report("input bytes per multiply-add", meter["watched_bytes"] / (32 * kOutputs * kWidth));
}

// The difference between two widths leaves the loop over columns. It needs counted shaders.
void count_instructions(Probe& probe, Meter& meter) {
  for (int index = static_cast<int>(DType::kF32); index < kDTypeCount; ++index) {
    const auto type = static_cast<DType>(index);
    for (const int rows : {1, 8}) {
      const auto others = [&](int width) {
        const Rows in = probe.rows(rows, width);
        const std::array out = {Projection{probe.weights({type, kOutputs, width}), nullptr,
                                           probe.zeros(rows, kOutputs)}};
        meter.run([&] { probe.backend().project(in, out); });
        return meter["instructions"] - (meter["matrix_products"] == 0 ? kOutputs * width : 0);
      };
      report(dtype_name(type) + " at " + std::to_string(rows),
             (others(4096) - others(2048)) / kOutputs / 2048);
    }
  }
}

// The 35B-A3B model uses 8 of 256 experts. Rows choose independently.
void count_experts(Probe& probe, Meter& meter, DType type) {
  constexpr int kExperts = 256;
  constexpr int kUsed = 8;
  const auto run = [&](int rows, int width) {
    const Matrix* stack = probe.weights({type, kExperts * width, width}, kExperts);
    const Experts experts = {.gate = stack, .up = stack, .down = stack, .used = kUsed};
    const std::array tables = {probe.rows(rows, width), probe.rows(rows, kExperts),
                               probe.zeros(rows, width)};
    meter.run([&] { probe.backend().add_experts(experts, tables[0], tables[1], tables[2]); });
    return 3.0 * rows * kUsed * width * width;
  };
  const double useful = run(8, 128);
  report("multiply-adds, experts at 8 rows", meter.multiply_adds() / useful);
  run(256, 32);
  report("idle threadgroups", meter["idle_threadgroups"] / meter["threadgroups"]);
}

// The 8B model has 32 heads of 128 values, on 8 KV heads.
void count_attention(Probe& probe, Meter& meter) {
  const KvShape shape = {1, 8, 128};
  const std::vector<std::byte*> blocks(
      16, probe.zeros<std::byte>(probe.backend().kv_block_bytes(shape)));
  const Segment segment = {.blocks = blocks, .history = 999, .count = 1};
  const std::array rows = {probe.rows(1, 4096), probe.zeros(1, 4096)};
  meter.run([&] { probe.backend().attend({shape, 0, {&segment, 1}}, rows[0], {}, rows[1]); });
  report("working simdgroups", meter["working_simdgroups"]);
}

}  // namespace
}  // namespace kapitsa::testing

int main(int count, char** arguments) {
  using namespace kapitsa::testing;
  const auto backend = kapitsa::metal::make_backend();
  Probe probe(*backend);
  Meter meter(*backend);
  kapitsa::DType type = kapitsa::DType::kQ4;
  for (const std::string_view part : std::span(arguments, count).subspan(1)) {
    if (part.starts_with("type=")) type = kapitsa::dtype_from_name(part.substr(5));
    if (part == "products") count_products(probe, meter, type);
    if (part == "instructions") count_instructions(probe, meter);
    if (part == "experts") count_experts(probe, meter, type);
    if (part == "attention") count_attention(probe, meter);
  }
}
