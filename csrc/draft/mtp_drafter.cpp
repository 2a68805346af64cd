#include "draft/mtp_drafter.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "backend/stream_ops.h"
#include "draft/trained.h"
#include "model/builder.h"
#include "model/streams.h"

namespace kapitsa {
namespace {

std::string named(const char* name) { return std::string(kMtpPrefix) + name; }

class MtpNetwork final : public FeatureNetwork {
 public:
  MtpNetwork(const std::shared_ptr<const MtpHead>& head, const std::shared_ptr<Backend>& backend)
      : head_(*head), backend_(*backend), decoder_({head, &head->model}, backend) {}

  Logits start(std::span<const Segment> segments, Rows states, std::span<const Token> tokens,
               Wanted wanted) override {
    const float epsilon = head_.model.norm_epsilon;
    const Rows embedded = embedded_.embedded(*head_.model.embedding, tokens);
    const int streams = head_.model.spec.streams;
    const Rows pairs = pairs_.rows(states.count * std::max(streams, 1), 2 * embedded.width);
    rows_.resize(pairs.count);
    for (int at = 0; at < pairs.count; ++at) rows_[at] = at / std::max(streams, 1);
    backend_.combine(Combine::kCopy, normed_.normed(embedded, head_.embedding_gain, epsilon), rows_,
                     pairs, 0);
    const Rows normed = normed_.rows(states.count, states.width);
    if (streams > 0) {
      backend_.stream_ops().norm(states, streams, head_.hidden_gain, epsilon, normed);
    } else {
      backend_.rms_norm(states, head_.hidden_gain, epsilon, normed);
    }
    backend_.combine(Combine::kCopy, in_pieces(normed, embedded.width), {}, pairs, embedded.width);
    const Rows state = {embedded_.project(head_.join, pairs).data, states.count, states.width};
    Logits logits = decoder_.start(segments, state, wanted);
    if (streams > 0) logits.hidden = wanted.pick(state, pairs_);
    return logits;
  }

  bool can_run_ahead() const override { return true; }

 private:
  const MtpHead& head_;
  Backend& backend_;
  Decoder decoder_;
  Scratch embedded_{backend_}, normed_{backend_}, pairs_{backend_};
  std::vector<int> rows_;
};

void check_own_file(const NativeFile& file, const Model& target) {
  const Spec own = Spec::parse(file.read("spec"));
  NamedIntegers settings(file.read(kDrafterEntry));
  check_target_sizes(target, own.hidden, own.vocabulary);
  check_target_depth(target, settings.take("target_layers", 0, 1 << 30));
  settings.check_none_left();
}

}  // namespace

bool has_mtp_head(const NativeFile& file) { return file.has(named("join")); }

std::shared_ptr<MtpHead> load_mtp_head(const NativeFile& file, std::shared_ptr<const Model> target,
                                       Backend& backend, const std::function<void()>& poll) {
  if (file.has(kDrafterEntry)) check_own_file(file, *target);
  auto head = std::make_shared<MtpHead>();
  const int streams = target->spec.streams;
  head->target_layers.resize(std::max(streams, 1));
  std::iota(head->target_layers.begin(), head->target_layers.end(),
            count_of(target->layers) + (streams > 0 ? 1 : 0));
  Model& model = head->model;
  model.spec = target->spec;
  model.spec.layers = {model.spec.default_layer};
  model.norm_epsilon = target->norm_epsilon;
  model.rope_tables = {target->rope_tables[0]};
  model.embedding = target->embedding;
  model.head = target->head;
  head->target = std::move(target);

  TensorSource source(file, backend, model, poll);
  const int hidden = model.spec.hidden;
  head->embedding_gain = source.vector(named("embedding_norm"), hidden);
  head->hidden_gain = source.vector(named("hidden_norm"), head->state_width());
  head->join = source.linear(named("join"), hidden, 2 * hidden);
  load_layer(source, model, named("layer."));
  require(model.recurrent_bytes.state == 0, file.path(),
          ": the MTP head must be an attention layer");
  if (streams > 0) {
    model.final_gates = load_stream_gates(source, named("final_gates."), model.spec, false);
  } else {
    model.final_gain = source.vector(named("final_norm"), hidden);
  }
  source.check_all_used([](const std::string& name) { return !name.starts_with(kMtpPrefix); });
  return head;
}

std::shared_ptr<Drafter> make_mtp_drafter(const std::shared_ptr<const MtpHead>& head,
                                          const std::shared_ptr<Backend>& backend,
                                          bool frequent_only) {
  return make_feature_drafter(head, std::make_unique<MtpNetwork>(head, backend), backend,
                              frequent_only);
}

}  // namespace kapitsa
