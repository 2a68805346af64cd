// Matrix products and embeddings, for every type of weight.
#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "backend/cpu/kernels.h"
#include "operands.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

// Activations whose rounding to 8 bits is known. Each long span has a power of two for its
// step, and each group a value of 127 steps. The first two rows hold only extreme codes, and the
// third starts with zeros. With `own_steps`, each group has a step of its own.
struct Activations {
  Activations(Random& random, int rows, int width, bool own_steps) {
    for (int row = 0; row < rows; ++row) {
      float step = 0;
      for (int first = 0; first < width; first += kGroup) {
        if (own_steps || first % cpu::kLongInputSpan == 0)
          step = row == 2 && first == 0 ? 0 : std::ldexp(1.0F, -random.below(10));
        const int size = std::min(kGroup, width - first);
        const int extreme = random.below(size);
        for (int i = 0; i < size; ++i) {
          const bool full = row < 2 || i == extreme;
          const int code = full ? 127 - 254 * (row % 2) : random.below(253) - 126;
          rounded.push_back(step * code);
          exact.push_back(step * (code + (full ? 0 : random.between(-0.49F, 0.49F))));
        }
      }
    }
  }

  std::vector<float> exact;
  std::vector<float> rounded;
};

std::unique_ptr<Matrix> with_rotation(std::unique_ptr<Matrix> matrix, Backend& backend,
                                      const std::vector<float>& factors, int block,
                                      uint64_t digest) {
  Buffer memory = backend.allocate(factors.size() * sizeof(float));
  std::ranges::copy(std::as_bytes(std::span(factors)), memory.get());
  matrix->rotate_input(std::move(memory), block, digest);
  return matrix;
}

// Whether each group of an input that is not rotated has a step of its own.
bool rounds_by_group(MatrixShape shape) {
  return input_span(shape.type) == kGroup || dtype_bits(shape.type) == 2;
}

// Projects one input through all the shapes in one call. `variant` turns bias and accumulation on.
void check_projections(Backend& backend, const std::vector<MatrixShape>& shapes, int rows,
                       int variant) {
  Random random(rows);
  const int width = shapes[0].cols;
  const Activations input(random, rows, width, std::ranges::all_of(shapes, rounds_by_group));
  std::vector<Weights> weights;
  std::vector<std::unique_ptr<Matrix>> matrices;
  std::vector<Operand<float>> biases;
  std::vector<Table> outputs;
  std::vector<Projection> projections;
  outputs.reserve(shapes.size());
  for (const MatrixShape& shape : shapes) {
    matrices.push_back(weights.emplace_back(random, shape).load(backend));
    biases.emplace_back(random.floats(shape.rows, 50));
    outputs.push_back(random_table(random, rows, shape.rows, 50));
    projections.push_back({matrices.back().get(), variant % 2 == 1 ? biases.back().data() : nullptr,
                           outputs.back().rows(), variant / 2 % 2 == 1});
    ++variant;
  }
  const std::vector<Table> before = outputs;
  backend.project(Table(input.exact, width).rows(), projections);
  backend.finish();

  for (int m = 0; m < count_of(shapes); ++m) {
    // Only the CPU rounds activations.
    const bool quantized = is_quantized(shapes[m].type) && is_cpu(backend);
    const std::vector<float>& x = quantized ? input.rounded : input.exact;
    // A group adds one term, two if it has a bias or halves, or four with both. Their factors then
    // round three times.
    const bool symmetric = format_of(shapes[m].type).scaling == Scaling::kSymmetric;
    const int terms = format_of(shapes[m].type).scaling == Scaling::kHalfFloors ? 4 : 2;
    const int64_t per_sum = symmetric ? shapes[m].groups() + 1 : terms * shapes[m].groups() + 3;
    const int unpacking = is_quantized(shapes[m].type) ? 1 : 0;
    const int64_t roundings = (quantized ? per_sum : width + unpacking) + 2;
    for (int row = 0; row < rows; ++row) {
      for (int out = 0; out < shapes[m].rows; ++out) {
        const double bias = projections[m].bias != nullptr ? biases[m][out] : 0;
        const double old = projections[m].accumulate ? before[m].at(row, out) : 0;
        double sum = bias + old;
        double magnitude = std::abs(bias) + std::abs(old);
        for (int i = 0; i < width; ++i) {
          sum += weights[m].at(out, i).value * x[row * width + i];
          magnitude += weights[m].at(out, i).magnitude * std::abs(x[row * width + i]);
        }
        CHECK_NEAR(outputs[m].at(row, out), sum, roundings * kRounding * magnitude,
                   dtype_name(shapes[m].type), " width ", width, " row ", row, " of ", rows,
                   " output ", out);
      }
    }
    CHECK(outputs[m].intact(), dtype_name(shapes[m].type), " rows ", rows);
  }
}

TEST(products_match_the_reference_at_every_row_count) {
  for_each_backend([](Backend& backend) {
    std::vector<MatrixShape> shapes;
    for (const DType type : weight_types()) shapes.push_back({type, 35, 75});
    for (int rows = 1; rows <= 17; ++rows) check_projections(backend, shapes, rows, rows);
    check_projections(backend, shapes, 51, 0);
    std::erase_if(shapes, std::not_fn(rounds_by_group));
    check_projections(backend, shapes, 9, 0);
  });
}

TEST(products_match_the_reference_at_awkward_shapes) {
  for_each_backend([](Backend& backend) {
    int variant = 0;
    for (const DType type : weight_types()) {
      for (const auto& [outputs, width] :
           {std::pair{1, 1}, {16, 32}, {81, 17}, {32, 301}, {3, 1030}}) {
        check_projections(backend, {{type, outputs, width}}, 5, variant++);
      }
      check_projections(backend, {{type, 3, 500}}, 18, variant++);  // threads share the rounding
    }
  });
}

// Small whole numbers, so that the rotation is exact whatever the order of its sums.
TEST(a_matrix_with_a_rotation_gives_the_product_of_the_rotated_input) {
  for_each_backend([](Backend& backend) {
    Random random(3);
    for (const auto& [block, width, rows] :
         {std::array{64, 320, 1}, {256, 1280, 11}, {1024, 2048, 3}}) {
      const auto whole_numbers = [&](int count) {
        std::vector<float> values(count);
        for (float& value : values) value = static_cast<float>(random.below(15) - 7);
        return values;
      };
      const std::vector<float> in = whole_numbers(rows * width);
      const std::array factors = {whole_numbers(width), whole_numbers(width), std::vector<float>()};
      // The first three share a rotation, the fourth has another, and the last has none.
      const std::array<std::pair<DType, int>, 5> kinds = {{{DType::kQ4G64, 0},
                                                           {DType::kQ6G64, 0},
                                                           {DType::kQ8, 0},
                                                           {DType::kQ4G64, 1},
                                                           {DType::kQ4G64, 2}}};
      std::vector<std::unique_ptr<Matrix>> matrices;
      std::vector<Table> expected;
      for (const auto& [type, which] : kinds) {
        std::vector<float> rotated = in;
        for (int at = 0; which < 2 && at < rows * width; ++at) {
          const int first = at - at % block;
          rotated[at] = 0;
          for (int from = first; from < first + block; ++from) {
            const bool odd = std::popcount(static_cast<unsigned>(at & from & (block - 1))) % 2 == 1;
            rotated[at] += (odd ? -in[from] : in[from]) * factors[which][from % width];
          }
        }
        auto matrix = Weights(random, {type, 19, width}).load(backend);
        expected.push_back(random_table(random, rows, 19));
        Table input(rotated, width);
        backend.project(input.rows(),
                        std::array{Projection{matrix.get(), nullptr, expected.back().rows()}});
        backend.finish();
        matrices.push_back(
            which < 2 ? with_rotation(std::move(matrix), backend, factors[which], block, which)
                      : std::move(matrix));
      }
      std::vector<Table> actual(kinds.size(), random_table(random, rows, 19));
      std::vector<Projection> projections;
      projections.reserve(kinds.size());
      for (size_t m = 0; m < kinds.size(); ++m)
        projections.push_back({matrices[m].get(), nullptr, actual[m].rows()});
      Table input(in, width);
      backend.project(input.rows(), projections);
      backend.finish();
      for (size_t m = 0; m < kinds.size(); ++m) {
        CHECK(actual[m].part(0, 0, rows * 19) == expected[m].part(0, 0, rows * 19), "block ", block,
              " matrix ", m);
      }
    }
  });
}

// The input is chosen to become whole steps once it is rotated. Every sum on the way is exact.
TEST(rotated_ternary_weights_match_the_reference_with_the_same_bits_at_every_row_count) {
  for_each_backend([](Backend& backend) {
    constexpr int kBlock = 64;
    constexpr int kWidth = 1024 + 3 * kBlock;
    constexpr int kRows = 11;
    Random random(5);
    const std::vector<float> x = Activations(random, kRows, kWidth, false).rounded;
    std::vector<float> plain(x.size());
    for (size_t at = 0; at < x.size(); ++at) {
      for (size_t i = 0; i < kBlock; ++i)
        plain[at] += x[at - at % kBlock + i] * (std::popcount(at & i) % 2 == 1 ? -1.0F : 1.0F);
    }
    Table in(plain, kWidth);
    for (const DType type : {DType::kQ2G64, DType::kQ2G128}) {
      const Weights weights(random, {type, 35, kWidth});
      const std::vector<float> factors(kWidth, 1.0F / kBlock);
      const auto matrix = with_rotation(weights.load(backend), backend, factors, kBlock, 0);
      std::vector<Table> out(kRows + 1, random_table(random, kRows, 35));
      for (int rows = kRows; rows > 0; --rows) {
        backend.project(in.rows(0, rows),
                        std::array{Projection{matrix.get(), nullptr, out[rows].rows(0, rows)}});
        backend.finish();
        CHECK(out[rows].part(0, 0, rows * 35) == out[kRows].part(0, 0, rows * 35), "rows ", rows);
      }
      const int roundings = is_cpu(backend) ? kWidth / kGroup : kWidth + 1;
      for (int at = 0; at < kRows * 35; ++at) {
        double sum = 0;
        double magnitude = 0;
        for (int i = 0; i < kWidth; ++i) {
          const double term = weights.at(at % 35, i).value * x[at / 35 * kWidth + i];
          sum += term;
          magnitude += std::abs(term);
        }
        CHECK_NEAR(out[kRows].at(at / 35, at % 35), sum, roundings * kRounding * magnitude,
                   dtype_name(type), " value ", at);
      }
    }
  });
}

TEST(a_fused_norm_and_gate_give_the_bits_of_separate_operations) {
  for_each_backend([](Backend& backend) {
    Random random(4);
    for (const auto& [gate, up] : {std::pair{DType::kQ4G64, DType::kQ6G64},
                                   {DType::kQ8, DType::kQ4G64},
                                   {DType::kF16, DType::kF16}}) {
      const std::array matrices = {Weights(random, {gate, 75, 600}).load(backend),
                                   Weights(random, {up, 75, 600}).load(backend)};
      const Operand<float> gain(random.floats(600, 1));
      const Operand<float> bias(random.floats(75, 1));
      for (const int rows : {1, 19}) {
        Table state = random_table(random, rows, 600);
        Table normed = random_table(random, rows, 600);
        std::vector<Table> out(4, random_table(random, rows, 75));
        const auto pair = [&](int first) {
          return std::array{Projection{matrices[0].get(), bias.data(), out[first].rows()},
                            Projection{matrices[1].get(), bias.data(), out[first + 1].rows()}};
        };
        backend.project_and_glu({state.rows(), gain.data(), 1e-5F}, normed.rows(), pair(0), {});
        backend.rms_norm(state.rows(), gain.data(), 1e-5F, normed.rows());
        backend.project(normed.rows(), pair(2));
        backend.glu({}, out[2].rows(), out[3].rows());
        backend.finish();
        CHECK(out[0].part(0, 0, rows * 75) == out[2].part(0, 0, rows * 75), dtype_name(gate));
        CHECK(out[0].intact(), dtype_name(gate));
      }
    }
  });
}

TEST(embedding_returns_the_stored_rows) {
  for_each_backend([](Backend& backend) {
    Random random(1);
    for (const DType type : weight_types()) {
      const int rows = type == DType::kF32 ? 300 : 70;  // 300 rows are loaded in several slices
      const Weights weights(random, {type, rows, 277});
      const std::array<Token, 7> tokens = {0, rows - 1, 1, 31, 32, 48, 0};
      Table out = random_table(random, count_of(tokens), 277);
      backend.embed(*weights.load(backend), tokens, out.rows());
      backend.finish();
      // A bias makes it inexact, and so do 25 bits of scale, step and level.
      const int roundings = format_of(type).floats == 2 ? 2 : type == DType::kIq4Steps ? 1 : 0;
      for (int row = 0; row < count_of(tokens); ++row) {
        for (int i = 0; i < 277; ++i) {
          const Weight& weight = weights.at(tokens[row], i);
          CHECK_NEAR(out.at(row, i), weight.value, roundings * kRounding * weight.magnitude,
                     dtype_name(type), " row ", row);
        }
      }
      CHECK(out.intact(), dtype_name(type));
    }
  });
}

TEST(a_rotated_embedding_returns_the_weights_of_the_unrotated_input) {
  for_each_backend([](Backend& backend) {
    Random random(4);
    for (const auto& [block, width] : {std::pair{64, 320}, {1024, 2048}}) {
      const Weights weights(random, {DType::kQ2G64, 35, width});
      const std::vector<float> factors = random.floats(width, 1);
      const auto table = with_rotation(weights.load(backend), backend, factors, block, 0);
      const std::array<Token, 3> tokens = {34, 1, 7};
      Table out = random_table(random, count_of(tokens), width);
      backend.embed(*table, tokens, out.rows());
      backend.finish();
      const int roundings = std::countr_zero(static_cast<unsigned>(block)) + 1;
      for (int at = 0; at < count_of(tokens) * width; ++at) {
        const int column = at % width;
        double sum = 0;
        double magnitude = 0;
        for (int i = 0; i < block; ++i) {
          const Weight& weight = weights.at(tokens[at / width], column - column % block + i);
          const bool odd = std::popcount(static_cast<unsigned>(column & i)) % 2 == 1;
          sum += odd ? -weight.value : weight.value;
          magnitude += weight.magnitude;
        }
        CHECK_NEAR(out.at(at / width, column), sum * factors[column],
                   roundings * kRounding * magnitude, "block ", block, " value ", at);
      }
      CHECK(out.intact(), "block ", block);
    }
  });
}

TEST(an_exponent_scales_over_its_whole_range) {
  for_each_backend([](Backend& backend) {
    constexpr std::array kExponents = {0, 40, 126, 127, 128, 129, 200};
    const auto read = [&](int first, int count, std::byte* codes, std::byte* records) {
      std::fill_n(codes, count * 16, std::byte{0x22});  // the level 1
      for (int row = 0; row < count; ++row) {
        records[row] = static_cast<std::byte>(kExponents.at(first + row));
      }
    };
    const auto matrix = backend.load_matrix({DType::kMxfp4, count_of(kExponents), 32}, 1, read);
    Table in(std::vector<float>(32, 127), 32);
    Table out(std::vector<float>(kExponents.size()), count_of(kExponents));
    backend.project(in.rows(), std::array{Projection{matrix.get(), nullptr, out.rows()}});
    backend.finish();
    for (int row = 0; row < count_of(kExponents); ++row) {
      const float expected = row == 0 ? 0 : std::ldexp(32.0F * 127, kExponents.at(row) - 127);
      CHECK(out.at(0, row) == expected, "exponent ", kExponents.at(row));
    }
  });
}

TEST(a_product_gives_a_row_the_same_bits_among_any_number_of_rows) {
  for_each_backend([](Backend& backend) {
    Random random(2);
    for (const DType type : weight_types()) {
      const auto matrix = Weights(random, {type, 35, 290}).load(backend);
      Table in = random_table(random, 19, 290);
      Table alone = random_table(random, 19, 35);
      for (int row = 0; row < 19; ++row) {
        backend.project(in.rows(row, 1),
                        std::array{Projection{matrix.get(), nullptr, alone.rows(row, 1)}});
      }
      backend.finish();
      for (const int rows : {2, 3, 5, 8, 19}) {
        Table out = random_table(random, rows, 35);
        backend.project(in.rows(0, rows),
                        std::array{Projection{matrix.get(), nullptr, out.rows()}});
        backend.finish();
        CHECK(out.part(0, 0, rows * 35) == alone.part(0, 0, rows * 35), dtype_name(type), " rows ",
              rows);
      }
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
