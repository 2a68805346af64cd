#include "seeds.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "backend/cpu/cpu_backend.h"
#include "base/check.h"
#include "draft/assistant_drafter.h"
#include "draft/block/block_drafter.h"
#include "draft/eagle_drafter.h"
#include "draft/trained.h"
#include "model/builder.h"

namespace kapitsa::fuzz {
namespace {

constexpr int kMostRepairs = 300;

// The reader takes a path. This one names memory, and leaves nothing behind after a crash.
std::string path_of(std::string_view file) {
  static const int descriptor = ::memfd_create("fuzzed.kap", 0);
  if (::ftruncate(descriptor, std::ssize(file)) != 0 ||
      ::pwrite(descriptor, file.data(), file.size(), 0) != std::ssize(file)) {
    std::abort();
  }
  return "/proc/self/fd/" + std::to_string(descriptor);
}

Backend& scratch_backend() {
  static const std::shared_ptr<Backend> backend = cpu::make_backend(1);
  return *backend;
}

std::string between(const std::string& text, std::string_view before, std::string_view after) {
  const size_t found = text.find(before);
  if (found == std::string::npos) return {};
  const size_t start = found + before.size();
  return text.substr(start, text.find(after, start) - start);
}

bool repair(Image& image, const std::string& message, Random& random) {
  if (const std::string name = between(message, " has no entry ", "\n"); !name.empty()) {
    return image.emplace(name, random_tensor({DType::kF32, 1, 1}, random)).second;
  }
  if (const std::string name = between(message, " has the tensor ", ", for"); !name.empty()) {
    return image.erase(name) > 0;
  }
  const auto found = image.find(between(message, ": tensor ", " has shape"));
  const std::string sizes = between(message, "expected [", "]");
  if (found == image.end() || sizes.empty()) return false;
  char* rest = nullptr;
  const int64_t rows = std::strtoll(sizes.c_str(), &rest, 10);
  const int64_t cols = *rest == ',' ? std::strtoll(rest + 1, nullptr, 10) : 0;
  if (std::min(rows, cols) <= 0 || std::max(rows, cols) > kLargestFile) return false;
  const MatrixShape shape = {found->second.shape.type, static_cast<int>(rows),
                             static_cast<int>(cols)};
  if (shape.bytes() > kLargestFile) return false;
  found->second = random_tensor(shape, random);
  return true;
}

// Words stand for lines. `tensors` are those whose presence chooses a kind of layer or an option.
Image grown(std::string spec, std::string drafter, std::initializer_list<const char*> tensors,
            const std::string& kind = "") {
  Random random(spec.size() + drafter.size());
  spec += "hidden=4 heads=2 kv_heads=1 head_size=4 rotary_size=2 vocabulary=12 context=64 ";
  std::ranges::replace(spec, ' ', '\n');
  std::ranges::replace(drafter, ' ', '\n');
  Image image = {{"spec", bytes_entry(spec)}};
  if (drafter.empty()) {
    image["vocabulary"] = bytes_entry(Vocabulary::store(std::vector<std::string>(11, " a")));
  } else {
    image["drafter"] = bytes_entry(drafter);
  }
  if (!kind.empty()) image["drafter_kind"] = bytes_entry(kind);
  if (kind == "assistant") image["clustered"] = bytes_entry(std::string(12 * sizeof(Token), '\0'));
  for (const char* name : tensors) image[name] = random_tensor({DType::kF32, 1, 1}, random);
  require(heal(image, random), "this seed does not load:\n", spec, drafter);
  return image;
}

const Image& dense_seed() {
  static const Image image = grown("layers=1 feed_forward=3 ", "", {});
  return image;
}

Image block_seed(const std::string& settings, std::initializer_list<const char*> tensors) {
  return grown("layers=1 feed_forward=3 ",
               "block=4 slots=3 mask_token=1 taps=2 taps.0=-1 taps.1=0 layers.0.window=3 "
               "layers.0.bidirectional=1 " +
                   settings,
               tensors);
}

}  // namespace

Loaded load(std::string_view file, Backend& backend) {
  static std::shared_ptr<const Model> dense;
  const NativeFile opened(path_of(file));
  if (!opened.has(kDrafterEntry)) {
    const std::shared_ptr<const Model> model = load_model(opened, backend);
    return {model, has_mtp_head(opened) ? load_mtp_head(opened, model, backend) : nullptr, nullptr};
  }
  if (!dense) {
    dense = load(serialize(dense_seed()), scratch_backend()).target;
    path_of(file);  // which the seed has just overwritten
  }
  const auto trained = [&](auto read, auto make) -> Loaded {
    const auto model = read(opened, dense, backend, std::function<void()>());
    return {dense, nullptr, [=](const auto& device) { return make(model, device, true); }};
  };
  const std::string kind = opened.has(kDrafterKindEntry) ? opened.read(kDrafterKindEntry) : "";
  if (kind == "eagle3") return trained(load_eagle_model, make_eagle_drafter);
  if (kind == "assistant") return trained(load_assistant, make_assistant_drafter);
  if (kind == "mtp") return trained(load_mtp_head, make_mtp_drafter);
  return trained(load_block_model, make_block_drafter);
}

bool heal(Image& image, Random& random) {
  for (int repairs = 0; repairs < kMostRepairs; ++repairs) {
    try {
      load(serialize(image), scratch_backend());
      return true;
    } catch (const Error& error) {
      if (!repair(image, error.what(), random)) break;
    }
  }
  return false;
}

const std::vector<Image>& seeds() {
  static const std::vector<Image> images = {
      dense_seed(),
      grown(
          "layers=1 feed_forward=3 delta_key_heads=1 delta_value_heads=2 delta_key_size=3 "
          "delta_value_size=2 delta_taps=3 tiled_heads=0 experts=3 experts_used=2 expert_size=2 "
          "shared_expert_size=2 renormalize=1 ",
          "",
          {"layers.0.delta.mixed", "layers.0.router", "layers.0.shared_gate", "mtp.join", "head"}),
      grown(
          "layers=2 feed_forward=3 layers.0.rotary_size=0 layers.0.heads=1 layers.1.rotary_size=4 "
          "layers.1.kv_heads=1 layers.1.head_size=4 layers.1.feed_forward=2 ",
          "", {}),
      block_seed("read_out=0 convolution_taps=0 convolution_group=0 ", {"head", "embedding"}),
      block_seed("read_out=1 rank=2 children=3 convolution_taps=2 convolution_group=2 ", {}),
      block_seed("read_out=2 rank=2 confidence_sees_parent=1 ", {"markov.cell", "confidence"}),
      block_seed("read_out=3 width=2 feed_forward=3 factors=2 layers=1 children=2 heads=1 ", {}),
      grown("layers=2 feed_forward=3 layers.1.window=2 ",
            "taps=2 taps.0=-1 taps.1=0 normed_residual=1 ", {"tap_norm.0", "head"}, "eagle3"),
      grown("layers=1 feed_forward=3 ", "target_hidden=4 clusters=4 clusters_used=2 ", {},
            "assistant"),
      grown("layers=1 feed_forward=3 ", "target_layers=1 ", {}, "mtp"),
  };
  return images;
}

}  // namespace kapitsa::fuzz
