#include "backend/metal/products.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace kapitsa::metal {
namespace {

using shader::kTile;

constexpr int kWidestRows = 4 * kTile;

// By shader::Storage, and then for 8, 16 and 32 rows. All three give a row the same bits.
constexpr std::string_view kKernels[][3] = {
    {"product_f32_8", "product_f32_16", "product_f32_32"},
    {"product_f16_8", "product_f16_16", "product_f16_32"},
    {"product_bf16_8", "product_bf16_16", "product_bf16_32"},
    {"product_q4_8", "product_q4_16", "product_q4_32"},
    {"product_q6_8", "product_q6_16", "product_q6_32"},
    {"product_q8_8", "product_q8_16", "product_q8_32"},
    {"product_iq4_8", "product_iq4_16", "product_iq4_32"},
};

static_assert(static_cast<int>(Scaling::kSymmetric) == shader::kSymmetric &&
              static_cast<int>(Scaling::kAffine) == shader::kAffine &&
              static_cast<int>(Scaling::kTwoLevel) == shader::kTwoLevel &&
              static_cast<int>(Scaling::kTwoLevelHalves) == shader::kTwoLevelHalves &&
              static_cast<int>(Scaling::kHalfFloors) == shader::kHalfFloors &&
              static_cast<int>(Scaling::kTable) == shader::kTable &&
              static_cast<int>(Scaling::kTableSteps) == shader::kTableSteps &&
              static_cast<int>(Scaling::kTableExponent) == shader::kTableExponent);

shader::Storage storage_of(DType type) {
  if (type == DType::kF32) return shader::kFloats;
  if (type == DType::kF16) return shader::kHalves;
  if (type == DType::kBF16) return shader::kBfloats;
  if (format_of(type).table != nullptr) return shader::kLevels;
  const int bits = dtype_bits(type);
  return bits == 4 ? shader::kFourBits : bits == 6 ? shader::kSixBits : shader::kEightBits;
}

const MetalMatrix& own(const Matrix& matrix) {
  const auto* found = dynamic_cast<const MetalMatrix*>(&matrix);
  require(found != nullptr, "Metal was given weights that another kind of backend loaded");
  return *found;
}

// Gathers products of one input into as few dispatches as their types allow.
class Products {
 public:
  Products(Stream& stream, shader::RowsView in, Pointer<const shader::SortedUse> uses = {},
           int uses_per_input = 1)
      : stream_(stream),
        args_{
            .products = {}, .in = in, .uses = uses, .uses_per_input = uses_per_input, .count = 0} {}

  void add(const Matrix& matrix, const float* bias, shader::RowsView out, bool accumulate) {
    const shader::Weights weights = own(matrix).view(stream_);
    const bool joins =
        args_.count < shader::kMostProducts && weights.storage == args_.products[0].weights.storage;
    if (!joins) dispatch();
    args_.products[args_.count++] = {
        .weights = weights,
        .bias = stream_.pointer(bias, args_.uses.address != 0 ? matrix.shape().rows : out.width),
        .out = out,
        .accumulate = accumulate ? 1 : 0,
        .first_panel = panels_};
    panels_ += static_cast<int>(ceil_div(out.width, shader::kPanel));
  }

  void dispatch() {
    if (args_.count == 0) return;
    const shader::Product& first = args_.products[0];
    const int rows = first.out.count;
    const bool by_expert = args_.uses.address != 0;
    const int size = by_expert || rows <= kTile ? 0 : rows <= 2 * kTile ? 1 : 2;
    const int64_t groups = by_expert ? rows : ceil_div(rows, kTile << size);
    stream_.dispatch(kKernels[first.weights.storage][size], args_, {groups, panels_},
                     round_up(rows, kTile) * panels_ * shader::kPanel * first.weights.columns);
    args_.count = 0;
    panels_ = 0;
  }

 private:
  Stream& stream_;
  shader::ProductArguments args_;
  int panels_ = 0;
};

void add_experts_to_rows(Stream& stream, const Experts& experts, Rows in, Rows scores, Rows out) {
  stream.begin();
  const int uses = in.count * experts.used;
  const int size = own(*experts.gate).part_rows();
  const shader::ExpertArguments args = {.scores = stream.view(scores),
                                        .results = stream.scratch_rows(uses, out.width),
                                        .out = stream.view(out),
                                        .uses = stream.scratch<shader::Use>(uses),
                                        .sorted = stream.scratch<shader::SortedUse>(uses),
                                        .scales = stream.pointer(experts.scales, scores.width),
                                        .used = experts.used,
                                        .renormalize = experts.renormalize ? 1 : 0};
  const shader::RowsView gate = stream.scratch_rows(uses, size);
  const shader::RowsView up = stream.scratch_rows(uses, size);
  stream.dispatch("route", args, {groups_for_simdgroups(in.count)});
  stream.dispatch("sort_uses", args, {groups_for_simdgroups(uses)});

  Products widening(stream, stream.view(in), {args.sorted.address}, experts.used);
  widening.add(*experts.gate, experts.gate_bias, gate, false);
  widening.add(*experts.up, experts.up_bias, up, false);
  widening.dispatch();
  glu(stream, experts.activation, gate, up);
  Products narrowing(stream, gate, {args.sorted.address});
  narrowing.add(*experts.down, experts.down_bias, args.results, false);
  narrowing.dispatch();
  stream.dispatch("add_experts", args, {groups_for_threads(out.width), out.count});
}

// How many of `rows` one dispatch may take, in whole tiles.
int rows_at_once(const Stream& stream, int64_t work_per_row, int rows) {
  const int64_t tiles = stream.limits().work / std::max<int64_t>(work_per_row, 1) / kWidestRows;
  return static_cast<int>(std::min<int64_t>(std::max<int64_t>(tiles, 1) * kWidestRows, rows));
}

}  // namespace

shader::Weights MetalMatrix::view(Stream& stream) const {
  const Format format = format_of(shape().type);
  const auto values =
      stream.pointer(reinterpret_cast<const uint8_t*>(memory_.get()), shape().bytes());
  shader::Weights weights = {
      .values = values,
      .records = {values.address + shape().rows * shape().value_bytes_per_row()},
      .value_stride = static_cast<int>(shape().value_bytes_per_row()),
      .record_stride = static_cast<int>(shape().scale_bytes_per_row()),
      .part_rows = part_rows(),
      .columns = shape().cols,
      .storage = storage_of(shape().type),
      .scales = static_cast<int>(format.scaling),
      .record_storage = storage_of(format.float_type),
      .record_size = format.record_size,
      .span_shift = std::countr_zero(static_cast<unsigned>(ceil_div(format.span, kGroup))),
      .levels = {}};
  if (const LevelTable* table = format.table) {
    std::ranges::transform(table->levels, weights.levels, [table](int8_t level) {
      return table->unit * static_cast<float>(level);
    });
  }
  return weights;
}

void embed(Stream& stream, const Matrix& table, std::span<const Token> tokens, Rows out) {
  stream.begin();
  // Tokens in a buffer may be a kernel's result, which does not exist yet.
  const bool in_buffer = stream.device().find(tokens.data(), tokens.size_bytes()) != nullptr;
  const shader::EmbedArguments args = {
      .table = own(table).view(stream),
      .tokens = in_buffer ? stream.pointer(tokens.data(), tokens.size()) : stream.upload(tokens),
      .out = stream.view(out)};
  stream.dispatch("embed", args, {groups_for_threads(ceil_div(out.width, 4)), out.count});
}

void project(Stream& stream, Rows in, std::span<const Projection> projections) {
  int64_t outputs = 0;
  for (const Projection& projection : projections) outputs += projection.out.width;
  const int most = rows_at_once(stream, outputs * in.width, in.count);
  for (int first = 0; first < in.count; first += most) {
    stream.begin();
    const int count = std::min(most, in.count - first);
    Products products(stream, stream.view(slice(in, first, count)));
    for (const auto& [matrix, bias, out, accumulate] : projections) {
      products.add(*matrix, bias, stream.view(slice(out, first, count)), accumulate);
    }
    products.dispatch();
  }
}

void glu(Stream& stream, const Activation& activation, shader::RowsView gate, shader::RowsView up) {
  const auto [slope, cubic, limit, shift] = activation;
  stream.dispatch("glu", shader::GluArguments{gate, up, slope, cubic, limit, shift},
                  {groups_for_threads(gate.width), gate.count});
}

void add_experts(Stream& stream, const Experts& experts, Rows in, Rows scores, Rows out) {
  const int64_t outputs = int64_t{2} * experts.used * own(*experts.gate).part_rows();
  const int most = rows_at_once(stream, outputs * in.width, in.count);
  for (int first = 0; first < in.count; first += most) {
    const int count = std::min(most, in.count - first);
    add_experts_to_rows(stream, experts, slice(in, first, count), slice(scores, first, count),
                        slice(out, first, count));
  }
}

}  // namespace kapitsa::metal
