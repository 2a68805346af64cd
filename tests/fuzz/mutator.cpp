// Changes a native file in ways that keep it consistent. Changed bytes alone would nearly always be
// refused for a shape that disagrees with the settings, and never reach a pass.
#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <limits>

#include "model/native_format.h"
#include "seeds.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace kapitsa::fuzz {
namespace {

constexpr std::array kSizes = {-1, 0,  0,  1,   1,   1,   2,    2,       3,       4,      5,
                               7,  8,  9,  15,  16,  17,  31,   32,      33,      48,     63,
                               64, 65, 96, 128, 256, 512, 1024, 1 << 11, 1 << 17, 1 << 24};
constexpr std::array kOptionalTensors = {"head",
                                         "embedding",
                                         "embedding_scale",
                                         "head_norm",
                                         "markov.gate",
                                         "markov.cell",
                                         "confidence",
                                         "mtp.join",
                                         "mtp.layer.router",
                                         "mtp.layer.delta.mixed",
                                         "layers.0.attention.gate",
                                         "layers.0.attention.query_norm",
                                         "layers.0.attention.key_norm",
                                         "layers.0.attention.score_scale",
                                         "layers.0.attention.rope_frequencies",
                                         "layers.0.residual_scale",
                                         "layers.0.shared_gate",
                                         "embedding_multiplier",
                                         "layers.0.delta.mixed",
                                         "layers.0.router",
                                         "layers.1.delta.mixed"};
using Limits = std::numeric_limits<float>;
constexpr std::array kFloats = {
    0.0F, -1.0F, 1e18F, Limits::max(), Limits::lowest(), Limits::infinity(), Limits::quiet_NaN()};

template <typename Items>
auto& pick(Items& items, Random& random) {
  return *std::next(items.begin(), random() % items.size());
}

void mutate_bytes(std::string& bytes, size_t first, size_t count) {
  if (count > 0) LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(&bytes[first]), count, count);
}

void change_setting(Image& image, Random& random) {
  Entry& entry = image[image.contains("drafter") && random() % 3 > 0 ? "drafter" : "spec"];
  std::string text = entry.bytes;
  const size_t equals = text.find('=', random() % (text.size() + 1));
  if (equals == std::string::npos) return;
  const int value = pick(kSizes, random);
  if (value > 3 && equals >= 6 && text.compare(equals - 6, 6, "layers") == 0) return;  // slow
  text.replace(equals + 1, text.find('\n', equals) - equals - 1, std::to_string(value));
  entry = bytes_entry(text);
}

void add_entry(Image& image, Random& random) {
  if (random() % 8 == 0) {
    std::string ids(random() % 60, '\0');
    for (size_t at = 0; at < ids.size(); at += sizeof(Token)) ids[at] = random() % 13;
    image["target_ids"] = bytes_entry(ids);
    return;
  }
  const std::string name =
      random() % 3 == 0 ? pick(image, random).first + ".bias" : pick(kOptionalTensors, random);
  image.emplace(name, random_tensor({DType::kF32, 1, 1}, random));
}

void change_entry(Entry& entry, Random& random) {
  const unsigned choice = random() % 3;
  if (choice == 0 && entry.shape.type != DType::kBytes) {
    entry.shape.type = static_cast<DType>(random() % kDTypeCount);
    entry.shape.rows = std::min<int>(entry.shape.rows, kLargestFile / 64);
    entry = random_tensor(entry.shape, random);
  } else if (choice == 1 && entry.bytes.size() >= sizeof(float)) {
    const size_t at = random() % (entry.bytes.size() / sizeof(float)) * sizeof(float);
    std::memcpy(&entry.bytes[at], &pick(kFloats, random), sizeof(float));
  } else {
    mutate_bytes(entry.bytes, 0, entry.bytes.size());
  }
}

std::string mutated(std::string_view file, Random& random) {
  static size_t seeds_given = 0;
  if (seeds_given < seeds().size()) return serialize(seeds()[seeds_given++]);
  std::optional<Image> parsed = parse(file);
  if (!parsed || random() % 50 == 0) return serialize(pick(seeds(), random));
  Image& image = *parsed;
  const unsigned choice = random() % 16;
  if (choice < 5) {
    change_setting(image, random);
    heal(image, random);
  } else if (choice < 7) {
    add_entry(image, random);
    heal(image, random);
  } else if (choice < 8) {
    image.erase(std::string(pick(image, random).first));
  } else if (choice < 13) {
    change_entry(pick(image, random).second, random);
  }

  std::string result = serialize(image);
  NativeHeader header = {};
  std::memcpy(&header, result.data(), sizeof header);
  if (choice == 13) mutate_bytes(result, 0, sizeof header);
  if (choice > 13) mutate_bytes(result, header.directory_offset, header.directory_size);
  repair_checksums(result);
  return result;
}

}  // namespace
}  // namespace kapitsa::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  kapitsa::fuzz::Random random(seed);
  const std::string file =
      kapitsa::fuzz::mutated({reinterpret_cast<const char*>(data), size}, random);
  if (file.size() > most) return size;
  std::ranges::copy(file, data);
  return file.size();
}
