#include "model/spec.h"

#include <algorithm>

#include "backend/views.h"
#include "base/check.h"
#include "model/named_integers.h"

namespace kapitsa {
namespace {

struct Field {
  const char* name = nullptr;
  int Spec::* value = nullptr;
  int most = 0;  // far above any real model, and low enough that no product of sizes overflows
  int least = 1;
};

constexpr Field kFields[] = {
    {"layers", &Spec::layers, 1 << 10},
    {"hidden", &Spec::hidden, 1 << 17},
    {"heads", &Spec::heads, 1 << 10},
    {"kv_heads", &Spec::kv_heads, 1 << 10},
    {"head_size", &Spec::head_size, 1 << 11},
    {"rotary_size", &Spec::rotary_size, 1 << 11},
    {"feed_forward", &Spec::feed_forward, 1 << 20, 0},
    {"vocabulary", &Spec::vocabulary, 1 << 22},
    {"context", &Spec::context, 1 << 24},
    {"delta_key_heads", &Spec::delta_key_heads, 1 << 10, 0},
    {"delta_value_heads", &Spec::delta_value_heads, 1 << 10, 0},
    {"delta_key_size", &Spec::delta_key_size, 1 << 10, 0},
    {"delta_value_size", &Spec::delta_value_size, 1 << 10, 0},
    {"delta_taps", &Spec::delta_taps, kMostTaps, 0},
    {"tiled_heads", &Spec::tiled_heads, 1, 0},
    {"experts", &Spec::experts, 1 << 12, 0},
    {"experts_used", &Spec::experts_used, 1 << 12, 0},
    {"expert_size", &Spec::expert_size, 1 << 17, 0},
    {"shared_expert_size", &Spec::shared_expert_size, 1 << 20, 0},
    {"renormalize", &Spec::renormalize, 1, 0},
};

}  // namespace

Spec Spec::parse(std::string_view text) {
  NamedIntegers settings(text);
  Spec spec;
  for (const Field& field : kFields) {
    spec.*field.value = settings.take(field.name, field.least, field.most);
  }
  settings.check_none_left();
  require(spec.heads % spec.kv_heads == 0, "the model's ", spec.heads,
          " query heads cannot share its ", spec.kv_heads, " key and value heads evenly");
  require(spec.rotary_size % 2 == 0 && spec.rotary_size <= spec.head_size, "RoPE cannot turn ",
          spec.rotary_size, " values of a head of ", spec.head_size);
  require(spec.delta_value_heads % std::max(1, spec.delta_key_heads) == 0, "the model's ",
          spec.delta_value_heads, " delta value heads cannot share its ", spec.delta_key_heads,
          " key heads evenly");
  require(spec.experts_used <= spec.experts, "the model cannot use ", spec.experts_used, " of its ",
          spec.experts, " experts");
  return spec;
}

}  // namespace kapitsa
