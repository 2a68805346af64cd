// Rounding weights to halves and to codes.
#include <algorithm>
#include <limits>

#include "base/half.h"
#include "model/quantize.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

constexpr int kHalfInfinity = 0x7C00;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// IEEE 754's definition, for magnitudes. Infinity's pattern gives 65536, where rounding needs it.
float half_value(int bits) {
  const int exponent = bits >> 10;
  const int fraction = bits & 1023;
  return std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : 1024 + fraction),
                    exponent - 25);
}

TEST(every_half_widens_to_its_value) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int magnitude = bits & 0x7FFF;
    const float value = half_to_float(bits);
    CHECK(std::signbit(value) == (bits != magnitude), bits);
    if (magnitude > kHalfInfinity) {
      CHECK(std::isnan(value), bits);
    } else {
      CHECK(std::abs(value) == (magnitude < kHalfInfinity ? half_value(magnitude) : kInfinity),
            bits);
    }
  }
}

TEST(floats_round_to_the_nearest_half_with_ties_to_even) {
  for (int bits = 0; bits < kHalfInfinity; ++bits) {
    const float middle = (half_value(bits) + half_value(bits + 1)) / 2;
    const std::pair<float, int> cases[] = {{half_value(bits), bits},
                                           {std::nextafter(middle, 0.0F), bits},
                                           {middle, bits + bits % 2},
                                           {std::nextafter(middle, kInfinity), bits + 1}};
    for (const auto& [value, expected] : cases) {
      CHECK(float_to_half(value) == expected, value);
      CHECK(float_to_half(-value) == (expected | 0x8000), -value);
    }
  }
  for (const float huge : {65536.0F, 1e30F, kInfinity}) {
    CHECK(float_to_half(huge) == kHalfInfinity, huge);
  }
  CHECK(float_to_half(1e-40F) == 0, "a subnormal float");
  CHECK(std::isnan(half_to_float(float_to_half(std::nanf("")))), "NaN");
}

double quantizer_error(const std::vector<float>& row, DType type) {
  const MatrixShape shape = {type, 1, count_of(row)};
  std::vector<std::byte> values(shape.value_bytes_per_row());
  std::vector<std::byte> scales(shape.scale_bytes_per_row());
  quantize_weights(row, type, values.data(), scales.data());
  double error = 0;
  for (int i = 0; i < shape.groups() * kGroup; ++i) {  // the padding must read as zeros
    const double weight = i < shape.cols ? row[i] : 0;
    error += std::pow(weight_at(type, values.data(), scales.data(), i).value - weight, 2);
  }
  return error;
}

double abs_max_error(const std::vector<float>& row, DType type) {
  const float most = type == DType::kQ4 ? 7 : 127;
  double error = 0;
  for (size_t first = 0; first < row.size(); first += kGroup) {
    const auto group = std::span(row).subspan(first, std::min<size_t>(kGroup, row.size() - first));
    float largest = 0;
    for (const float weight : group) largest = std::max(largest, std::abs(weight));
    const double scale = half_to_float(float_to_half(largest / most));
    for (const float weight : group) {
      const double code = scale == 0 ? 0 : std::round(weight / scale);
      error += std::pow(scale * std::clamp<double>(code, -most, most) - weight, 2);
    }
  }
  return error;
}

TEST(the_quantiser_is_no_worse_than_rounding_with_an_abs_max_scale) {
  const std::pair<const char*, float (*)(float)> distributions[] = {
      {"uniform", [](float x) { return x; }},
      {"bell", [](float x) { return 0.02F * std::atanh(0.999F * x); }},
      {"outliers", [](float x) { return std::abs(x) > 0.98F ? 40 * x : x; }},
      {"positive", [](float x) { return 2 + x; }},
      {"negative", [](float x) { return x - 2; }},
      {"tiny", [](float x) { return 1e-3F * x; }},
      {"huge", [](float x) { return 6e4F * x; }},
      {"zero", [](float /*x*/) { return 0.0F; }},
  };
  Random random(6);
  for (const DType type : {DType::kQ8, DType::kQ4}) {
    for (const auto& [name, shape] : distributions) {
      std::vector<float> row = random.floats(2003);
      std::ranges::transform(row, row.begin(), shape);
      CHECK(quantizer_error(row, type) <= abs_max_error(row, type), dtype_name(type), " ", name,
            ": ", quantizer_error(row, type), " against ", abs_max_error(row, type));
    }
  }
}

}  // namespace
}  // namespace kapitsa::testing
