// Weight formats, and the exactness contract on a small random model.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "base/half.h"
#include "cache/kv_cache.h"
#include "harness.h"
#include "model/builder.h"
#include "model/decoder.h"
#include "model/native_writer.h"
#include "model/quantize.h"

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
    error += std::pow(weight_at(type, values.data(), scales.data(), i) - weight, 2);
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

// No size is a whole number of vectors, groups or panels.
constexpr int kHidden = 36;
constexpr int kHeadSize = 6;
constexpr int kFeedForward = 27;
constexpr int kVocabulary = 29;

// A native file with biases, head norms, shared KV heads and partial RoPE.
class RandomModelFile {
 public:
  explicit RandomModelFile(DType type) : type_(type) {
    const int descriptor = ::mkstemp(path_.data());
    require(descriptor >= 0, "cannot create ", path_);
    ::close(descriptor);

    NativeWriter writer(path_);
    writer.add_bytes("spec", "layers=2\nheads=4\nkv_heads=2\nrotary_size=4\ncontext=512\nhidden=" +
                                 std::to_string(kHidden) +
                                 "\nhead_size=" + std::to_string(kHeadSize) +
                                 "\nfeed_forward=" + std::to_string(kFeedForward) +
                                 "\nvocabulary=" + std::to_string(kVocabulary));
    add_vector(writer, "norm_epsilon", {1e-5F});
    add_vector(writer, "rope_frequencies", {1.0F, 0.03F});
    add_vector(writer, "final_norm", random_.floats(kHidden));
    add_matrix(writer, "embedding", kVocabulary, kHidden);
    for (const std::string layer : {"layers.0.", "layers.1."}) {
      add_vector(writer, layer + "mixer_norm", random_.floats(kHidden));
      add_vector(writer, layer + "feed_forward_norm", random_.floats(kHidden));
      add_vector(writer, layer + "attention.query_norm", random_.floats(kHeadSize, 2));
      add_vector(writer, layer + "attention.key_norm", random_.floats(kHeadSize, 2));
      add_vector(writer, layer + "attention.value.bias", random_.floats(2 * kHeadSize));
      add_matrix(writer, layer + "attention.query", 4 * kHeadSize, kHidden);
      add_matrix(writer, layer + "attention.key", 2 * kHeadSize, kHidden);
      add_matrix(writer, layer + "attention.value", 2 * kHeadSize, kHidden);
      add_matrix(writer, layer + "attention.out", kHidden, 4 * kHeadSize);
      add_matrix(writer, layer + "feed_forward.gate", kFeedForward, kHidden);
      add_matrix(writer, layer + "feed_forward.up", kFeedForward, kHidden);
      add_matrix(writer, layer + "feed_forward.down", kHidden, kFeedForward);
    }
    writer.finish();
  }
  RandomModelFile(const RandomModelFile&) = delete;
  RandomModelFile& operator=(const RandomModelFile&) = delete;
  ~RandomModelFile() { ::unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

 private:
  static std::string temporary_folder() {
    const char* folder = std::getenv("TMPDIR");
    return folder != nullptr ? folder : "/tmp";
  }

  static void add_vector(NativeWriter& writer, const std::string& name, std::vector<float> values) {
    writer.write_rows(writer.add_tensor(name, {DType::kF32, 1, count_of(values)}), 0, DType::kF32,
                      std::as_bytes(std::span(values)));
  }

  void add_matrix(NativeWriter& writer, const std::string& name, int rows, int cols) {
    const int tensor = writer.add_tensor(name, {type_, rows, cols});
    const std::vector<float> values = random_.floats(rows * cols, 0.4F);
    if (dtype_bits(type_) != 16) {
      writer.write_rows(tensor, 0, DType::kF32, std::as_bytes(std::span(values)));
      return;
    }
    std::vector<uint16_t> narrow(values.size());
    std::ranges::transform(values, narrow.begin(), [&](float value) -> uint16_t {
      return type_ == DType::kF16 ? float_to_half(value) : std::bit_cast<uint32_t>(value) >> 16;
    });
    writer.write_rows(tensor, 0, type_, std::as_bytes(std::span(narrow)));
  }

  DType type_;
  Random random_{7};
  std::string path_ = temporary_folder() + "/kapitsa-XXXXXX";
};

struct Runner {
  Runner(const RandomModelFile& file, int threads, std::string_view isa)
      : backend(cpu::make_backend(threads, isa)),
        decoder(load_model(NativeFile(file.path()), *backend), backend),
        pool(backend, decoder.model().kv_shape()) {}

  KvCache read(std::span<const Token> tokens, int chunk) {
    KvCache cache(pool);
    while (cache.length() < count_of(tokens)) {
      const int count = std::min(chunk, count_of(tokens) - cache.length());
      decoder.forward(cache.chain(count), tokens.subspan(cache.length(), count), 0);
      cache.commit_chain(count);
    }
    return cache;
  }

  std::shared_ptr<Backend> backend;
  Decoder decoder;
  KvPool pool;
};

using Bits = std::vector<uint32_t>;

Bits bits_of(std::span<const float> logits) {
  Bits bits;
  for (const float logit : logits) {
    CHECK(std::isfinite(logit), logit);
    bits.push_back(std::bit_cast<uint32_t>(logit));
  }
  return bits;
}

std::vector<Token> random_tokens(Random& random, int count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = random.below(kVocabulary);
  return tokens;
}

// Plain decoding of every path, a token per pass and depth first. A copy of a cache shares its
// blocks, so a sibling overwrites the slots of the branch before it.
void decode_paths(Decoder& decoder, KvCache cache, const KfTree& tree, int row,
                  std::vector<Bits>& logits) {
  logits[row] = bits_of(decoder.forward(cache.chain(1), {&tree.token[row], 1}, 1)[0]);
  cache.commit_chain(1);
  for (int child = row + 1; child < tree.rows; ++child) {
    if (tree.parent[child] == row) decode_paths(decoder, cache, tree, child, logits);
  }
}

// Three runners that differ in threads and prompt chunks verify a series of trees, committing a
// path of each. A fourth decodes the same paths plainly.
void check_trees(DType type, std::string_view isa, int history, std::span<const int> sizes) {
  const RandomModelFile file(type);
  Random random(history);
  const std::vector<Token> prompt = random_tokens(random, history);
  Runner plain(file, 1, isa);
  KvCache plain_cache = plain.read(prompt, 1);
  Runner runners[] = {{file, 1, isa}, {file, 2, isa}, {file, 5, isa}};
  KvCache caches[] = {runners[0].read(prompt, 7), runners[1].read(prompt, history),
                      runners[2].read(prompt, 17)};

  for (const int rows : sizes) {
    const KfTree tree = random.tree(rows, kVocabulary);
    std::vector<Bits> expected(rows);
    decode_paths(plain.decoder, plain_cache, tree, 0, expected);
    CHECK(rows == 1 || expected[0] != expected[1], "the model ignores its input");

    const KfPath path = path_to(tree, random.below(rows));
    for (int index = 0; index < count_of(runners); ++index) {
      const Logits logits = runners[index].decoder.forward(caches[index].tree(tree), rows);
      for (int row = 0; row < rows; ++row) {
        CHECK(bits_of(logits[row]) == expected[row], dtype_name(type), " row ", row, " of ", rows,
              " after ", plain_cache.length(), " tokens on ", runners[index].backend->name());
      }
      caches[index].commit_path(path);
    }
    for (const int row : std::span(path.row).first(path.length)) {
      plain.decoder.forward(plain_cache.chain(1), {&tree.token[row], 1}, 0);
      plain_cache.commit_chain(1);
    }
  }
}

TEST(tree_rows_equal_plain_decoding_bit_for_bit) {
  for_each_isa([](std::string_view isa) {
    Random random(8);
    for (const DType type : kWeightTypes) {
      const int sizes[] = {2 + random.below(15), 64, 1, 17 + random.below(31)};
      check_trees(type, isa, 45 + random.below(15), sizes);
    }
  });
}

TEST(segments_in_one_pass_equal_passes_of_their_own) {
  for_each_isa([](std::string_view isa) {
    for (const DType type : kWeightTypes) {
      Runner runner(RandomModelFile(type), 3, isa);
      Random random(9);
      const KfTree wide = random.tree(13, kVocabulary);
      const KfTree single = random.tree(1, kVocabulary);
      const std::vector<Token> chunk = random_tokens(random, 19);
      KvCache caches[] = {runner.read(random_tokens(random, 20), 20), runner.read({}, 1),
                          runner.read(random_tokens(random, 3), 3)};
      const Segment segments[] = {caches[0].tree(wide), caches[1].chain(count_of(chunk)),
                                  caches[2].tree(single)};
      std::vector<Token> tokens(wide.token, wide.token + wide.rows);
      tokens.insert(tokens.end(), chunk.begin(), chunk.end());
      tokens.push_back(single.token[0]);

      const Logits logits = runner.decoder.forward(segments, tokens, count_of(tokens));
      std::vector<Bits> together(tokens.size());
      for (int row = 0; row < count_of(tokens); ++row) together[row] = bits_of(logits[row]);
      int first = 0;
      for (const Segment& segment : segments) {
        const Logits alone = runner.decoder.forward(
            segment, std::span(tokens).subspan(first, segment.count), segment.count);
        for (int row = 0; row < segment.count; ++row) {
          CHECK(bits_of(alone[row]) == together[first + row], dtype_name(type), " row ",
                first + row);
        }
        first += segment.count;
      }
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
