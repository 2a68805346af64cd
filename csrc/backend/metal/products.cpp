#include "backend/metal/products.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace kapitsa::metal {
namespace {

using shader::kPanel;
using shader::kTile;

// Up to this many rows, one threadgroup routes and sorts, which saves two barriers.
constexpr int kRowsRoutedAtOnce = 16;
// Up to this many threadgroups, as in a router, each norms the input for itself to save a barrier.
constexpr int kMostNormingPanels = 16;

static_assert(static_cast<int>(Scaling::kSymmetric) == shader::kSymmetric &&
              static_cast<int>(Scaling::kAffine) == shader::kAffine &&
              static_cast<int>(Scaling::kTwoLevel) == shader::kTwoLevel &&
              static_cast<int>(Scaling::kTwoLevelHalves) == shader::kTwoLevelHalves &&
              static_cast<int>(Scaling::kHalfFloors) == shader::kHalfFloors &&
              static_cast<int>(Scaling::kTable) == shader::kTable &&
              static_cast<int>(Scaling::kTableSteps) == shader::kTableSteps &&
              static_cast<int>(Scaling::kTableExponent) == shader::kTableExponent &&
              static_cast<int>(Scaling::kTableHalves) == shader::kTableHalves);

shader::Storage storage_of(DType type) {
  if (type == DType::kF32) return shader::kFloats;
  if (type == DType::kF16) return shader::kHalves;
  if (type == DType::kBF16) return shader::kBfloats;
  if (format_of(type).table != nullptr) return shader::kLevels;
  const int bits = dtype_bits(type);
  if (bits == 2) return shader::kTwoBits;
  return bits == 4 ? shader::kFourBits : bits == 6 ? shader::kSixBits : shader::kEightBits;
}

// A dispatch has one kernel and one input, and a threadgroup one table of levels.
bool share_a_dispatch(const Matrix& a, const Matrix& b) {
  const DType first = a.shape().type;
  const DType second = b.shape().type;
  return kernel_type(first) == kernel_type(second) &&
         format_of(first).table == format_of(second).table && a.rotates_like(b);
}

const MetalMatrix& own(const Matrix& matrix) {
  const auto* found = dynamic_cast<const MetalMatrix*>(&matrix);
  require(found != nullptr, "Metal was given weights that another kind of backend loaded");
  return *found;
}

shader::Glu glu_of(const Activation& activation) {
  return {activation.slope, activation.cubic, activation.limit, activation.shift};
}

void rotate(Stream& stream, shader::RowOperation direction, Rotation rotation, shader::RowsView in,
            shader::RowsView out) {
  stream.add_row_step({.in = in,
                       .out = out,
                       .factors = stream.pointer(rotation.factors, in.width),
                       .uses = {},
                       .number = static_cast<float>(rotation.block),
                       .operation = direction});
}

// Gathers products of one input into as few dispatches as their types allow.
class Products {
 public:
  Products(Stream& stream, shader::RowsView in) : stream_(stream), in_(in) {
    args_.uses_per_input = 1;
  }
  Products(Stream& stream, shader::RowsView in, const shader::ExpertArguments& routed,
           int uses_per_input)
      : Products(stream, in) {
    args_.order = {routed.order.address};
    args_.tiles = {routed.tiles.address};
    args_.tile_count = {routed.tile_count.address};
    args_.uses_per_input = uses_per_input;
    experts_ = routed.scores.width;
  }

  bool joins(const Matrix& matrix) const {
    return args_.count < shader::kMostProducts && share_a_dispatch(*last_, matrix);
  }
  bool has_rotated_for(const Matrix& matrix) const {
    return matrix.rotation().factors != nullptr && matrix.rotates_like(*last_);
  }

  void add(const Matrix& matrix, const float* bias, shader::RowsView out, bool accumulate) {
    if (last_ != nullptr && !joins(matrix)) dispatch();
    if (last_ == nullptr || !matrix.rotates_like(*last_)) args_.in = rotated(matrix.rotation());
    last_ = &matrix;
    args_.products[args_.count++] = {
        .weights = own(matrix).view(stream_),
        .bias = stream_.pointer(bias, experts_ > 0 ? matrix.shape().rows : out.width),
        .out = out,
        .accumulate = accumulate ? 1 : 0,
        .first_panel = 0};
  }

  // The two products so far are a gate and its partner. The first's output gets their activation.
  void fuse(const Activation& activation) {
    args_.gated = 1;
    args_.activation = glu_of(activation);
  }

  void norm_first(Rows unnormed, const float* gain, float epsilon) {
    args_.unnormed = stream_.input(unnormed);
    args_.gain = stream_.pointer(gain, unnormed.width);
    args_.epsilon = epsilon;
  }

  void dispatch() {
    if (args_.count == 0) return;
    const shader::Product& first = args_.products[0];
    const int rows = first.out.count;
    const int size = experts_ > 0 || rows <= kTile ? 0 : rows <= 2 * kTile ? 1 : 2;
    int panels = 0;
    for (shader::Product& product : std::span(args_.products).first(args_.count - args_.gated)) {
      product.first_panel = panels;
      panels += static_cast<int>(ceil_div(product.out.width, kPanel >> args_.gated));
    }
    // About the number of tiles, if the rows spread evenly over the experts.
    args_.grid_width =
        std::max(std::min(rows, experts_), static_cast<int>(ceil_div(rows, kTile << size)));
    stream_.dispatch(product_kernels(last_->shape().type)[size], args_, {args_.grid_width, panels},
                     round_up(rows, kTile) * panels * kPanel * first.weights.columns);
    args_.count = 0;
  }

 private:
  shader::RowsView rotated(Rotation rotation) {
    if (rotation.factors == nullptr) return in_;
    const shader::RowsView out = stream_.scratch_rows(in_.count, in_.width);
    rotate(stream_, shader::kRotate, rotation, in_, out);
    return out;
  }

  Stream& stream_;
  shader::RowsView in_;
  shader::ProductArguments args_ = {};
  const Matrix* last_ = nullptr;
  int experts_ = 0;
};

void add_experts_to_rows(Stream& stream, const Experts& experts, Rows in, Rows scores, Rows out) {
  stream.begin();
  const int uses = in.count * experts.used;
  const int size = experts.gate->part_rows();
  const Rows results = {stream.scratch_memory<float>(static_cast<size_t>(uses) * out.width), uses,
                        out.width};
  auto* choices = stream.scratch_memory<shader::Use>(uses);
  const bool by_sigmoid = experts.choice_bias != nullptr;
  const shader::ExpertArguments args = {
      .scores = stream.input(scores),
      .uses = stream.pointer(choices, uses),
      .order = stream.scratch<int>(uses),
      .tiles = stream.scratch<shader::ExpertTile>(uses),
      .tile_count = stream.scratch<int>(1),
      .scales = stream.pointer(experts.scales, scores.width),
      .choice_bias = stream.pointer(experts.choice_bias, scores.width),
      .ranked = by_sigmoid ? stream.scratch<float>(static_cast<size_t>(scores.count) * scores.width)
                           : Pointer<float>{},
      .used = experts.used,
      .renormalize = experts.renormalize ? 1 : 0};
  if (in.count <= kRowsRoutedAtOnce) {
    stream.dispatch("route_and_sort", args, {.simdgroups = shader::kMostSimdgroups});
  } else {
    stream.dispatch("route", args, {groups_for_simdgroups(in.count)});
    stream.dispatch("sort_uses", args, {groups_for_threads(uses)});
    stream.dispatch("list_tiles", args, {groups_for_threads(uses)});
  }

  const shader::RowsView gate = stream.scratch_rows(uses, size);
  Products widening(stream, stream.input(in), args, experts.used);
  widening.add(*experts.gate, experts.gate_bias, gate, false);
  const bool fused = widening.joins(*experts.up);
  const shader::RowsView up = fused ? gate : stream.scratch_rows(uses, size);
  widening.add(*experts.up, experts.up_bias, up, false);
  if (fused) widening.fuse(experts.activation);
  widening.dispatch();
  if (!fused) glu(stream, experts.activation, gate, up);
  Products narrowing(stream, gate, args, 1);
  narrowing.add(*experts.down, experts.down_bias, stream.view(results), false);
  narrowing.dispatch();

  stream.begin();
  stream.add_row_step({.in = stream.input(results),
                       .out = stream.view(out),
                       .factors = {},
                       .uses = stream.pointer<const shader::Use>(choices, uses),
                       .number = 0,
                       .operation = shader::kAddExperts});
}

// How many of `rows` one dispatch may take, in whole tiles.
int rows_at_once(const Stream& stream, int64_t work_per_row, int rows) {
  const int64_t tiles = stream.limits().work / std::max<int64_t>(work_per_row, 1) / kWidestRows;
  return static_cast<int>(std::min<int64_t>(std::max<int64_t>(tiles, 1) * kWidestRows, rows));
}

}  // namespace

DType kernel_type(DType type) {
  const Format format = format_of(type);
  if (format.scaling == Scaling::kTableSteps) return DType::kIq4Steps;
  if (type == DType::kQ2G128) return DType::kQ2G64;
  // Each affine span has three types in a row, one for each kind of float. So the type three places
  // back has the next shorter span.
  const bool longest = format.scaling == Scaling::kAffine && format.span > 2 * kGroup;
  return longest ? static_cast<DType>(static_cast<int>(type) - 3) : type;
}

const ProductKernels& product_kernels(DType type) {
  static const auto all = [] {
    std::array<ProductKernels, kDTypeCount> names;
    for (int index = 0; index < kDTypeCount; ++index) {
      const std::string stem = "product_" + dtype_name(kernel_type(static_cast<DType>(index)));
      names[index] = {stem + "_8", stem + "_16", stem + "_32"};
    }
    return names;
  }();
  return all[static_cast<int>(type)];
}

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
      .thin_rows = thin_rows_,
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
  if (table.rotation().factors == nullptr) return;
  stream.begin();
  rotate(stream, shader::kRotateBack, table.rotation(), stream.input(out), stream.view(out));
}

void project(Stream& stream, Rows in, std::span<const Projection> projections) {
  int64_t outputs = 0;
  for (const Projection& projection : projections) outputs += projection.out.width;
  const int most = rows_at_once(stream, outputs * in.width, in.count);
  for (int first = 0; first < in.count; first += most) {
    const int count = std::min(most, in.count - first);
    // Each kind of weights is an operation of its own, so that they may run side by side, unless
    // it can use a rotation that has been done.
    for (size_t next = 0; next < projections.size();) {
      stream.begin();
      Products products(stream, stream.input(slice(in, first, count)));
      do {
        const auto& [matrix, bias, out, accumulate] = projections[next++];
        products.add(*matrix, bias, stream.view(slice(out, first, count)), accumulate);
      } while (next < projections.size() && (products.joins(*projections[next].matrix) ||
                                             products.has_rotated_for(*projections[next].matrix)));
      products.dispatch();
    }
  }
}

bool norm_and_project(Stream& stream, Rows in, const float* gain, float epsilon,
                      const Projection& projection) {
  const auto& [matrix, bias, out, accumulate] = projection;
  const auto panels = static_cast<int>(ceil_div(out.width, kPanel));
  if (in.count > kTile || panels > kMostNormingPanels || matrix->rotation().factors != nullptr)
    return false;
  stream.begin();
  const shader::RowsView copies = stream.scratch_rows(panels * in.count, in.width);
  Products products(stream, {copies.data, in.count, in.width});
  products.norm_first(in, gain, epsilon);
  products.add(*matrix, bias, stream.view(out), accumulate);
  products.dispatch();
  return true;
}

bool project_and_glu(Stream& stream, Rows in, std::span<const Projection, 2> gate_and_up,
                     const Activation& activation) {
  const Projection& gate = gate_and_up[0];
  const Projection& up = gate_and_up[1];
  if (gate.accumulate || up.accumulate || !share_a_dispatch(*gate.matrix, *up.matrix)) {
    return false;
  }
  const int most = rows_at_once(stream, int64_t{2} * gate.out.width * in.width, in.count);
  for (int first = 0; first < in.count; first += most) {
    const int count = std::min(most, in.count - first);
    stream.begin();
    Products products(stream, stream.input(slice(in, first, count)));
    const shader::RowsView out = stream.view(slice(gate.out, first, count));
    products.add(*gate.matrix, gate.bias, out, false);
    products.add(*up.matrix, up.bias, out, false);
    products.fuse(activation);
    products.dispatch();
  }
  return true;
}

void glu(Stream& stream, const Activation& activation, shader::RowsView gate, shader::RowsView up) {
  stream.dispatch("glu", shader::GluArguments{gate, up, glu_of(activation)},
                  {groups_for_threads(gate.width), gate.count});
}

void add_experts(Stream& stream, const Experts& experts, Rows in, Rows scores, Rows out) {
  const int64_t outputs = int64_t{2} * experts.used * experts.gate->part_rows();
  const int most = rows_at_once(stream, outputs * in.width, in.count);
  for (int first = 0; first < in.count; first += most) {
    const int count = std::min(most, in.count - first);
    add_experts_to_rows(stream, experts, slice(in, first, count), slice(scores, first, count),
                        slice(out, first, count));
  }
}

}  // namespace kapitsa::metal
