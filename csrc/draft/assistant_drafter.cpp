#include "draft/assistant_drafter.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include "draft/draft_tree.h"
#include "draft/frequent_tokens.h"
#include "draft/trained.h"
#include "model/builder.h"
#include "model/decoder.h"

namespace kapitsa {
namespace {

// A logit that is not a number must not upset a sort.
float ordered(float logit) { return std::isnan(logit) ? -kHugeLogit : logit; }

class AssistantSession;

class AssistantDrafter final : public Drafter {
 public:
  AssistantDrafter(const std::shared_ptr<const AssistantModel>& model,
                   const std::shared_ptr<Backend>& backend, bool frequent_only)
      : model_(model),
        target_(*model->target),
        backend_(*backend),
        frequent_only_(frequent_only),
        target_layer_(count_of(target_.layers)),
        decoder_({model, &model->model}, backend) {}

  std::unique_ptr<DraftSession> open() override;
  void run_step(std::span<const Expansion> expansions, bool first) override;
  std::span<const int> target_layers() const override { return {&target_layer_, 1}; }

 private:
  friend class AssistantSession;

  void run_pass(std::span<AssistantSession* const> sessions, int scored);

  // Of a row of the last pass.
  TopChoices top(int row) {
    if (!model_->centroids.matrix) return logits_.top[row];
    const std::span<const float> scores(row_of(clusters_, row), clusters_.width);
    order_.resize(scores.size());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::partial_sort(order_, order_.begin() + model_->clusters_used, std::greater(),
                              [&](int cluster) { return ordered(scores[cluster]); });

    const std::span<const float> logits = logits_[row];
    const size_t size = model_->clustered.size() / scores.size();
    tokens_.clear();
    for (const int cluster : std::span(order_).first(model_->clusters_used)) {
      for (const Token token : std::span(model_->clustered).subspan(cluster * size, size)) {
        if (token < count_of(logits)) tokens_.push_back(token);
      }
    }
    const int kept = std::min(kTopChoices, count_of(tokens_));
    std::ranges::partial_sort(tokens_, tokens_.begin() + kept, std::greater(),
                              [&](Token token) { return ordered(logits[token]); });
    TopChoices top = {};
    for (int place = 0; place < kTopChoices; ++place) {
      top.token[place] = place < kept ? tokens_[place] : kNoToken;
      top.logit[place] = place < kept ? logits[tokens_[place]] : -kHugeLogit;
    }
    float total = 0;
    for (const Token token : tokens_) total += std::exp(logits[token] - top.logit[0]);
    top.log_total = top.logit[0] + std::log(total);
    return top;
  }

  std::shared_ptr<const AssistantModel> model_;
  const Model& target_;
  Backend& backend_;
  bool frequent_only_;
  int target_layer_;
  Decoder decoder_;
  Scratch embedded_{backend_}, pairs_{backend_};
  Logits logits_;
  Rows clusters_ = {};
  std::vector<int> order_;
  std::vector<Token> tokens_;
};

// The target always computes a prompt's last position, so a new session will do after a cache hit.
class AssistantSession final : public DraftSession {
 public:
  explicit AssistantSession(AssistantDrafter& drafter)
      : drafter_(drafter), state_(drafter.backend_), rows_(drafter.target_.spec.vocabulary) {}

  void begin(const DraftPrompt& prompt) override { cache_ = &prompt.cache->kv(); }
  void catch_up(std::span<const Token> /*tokens*/) override { rows_.clear(); }
  void commit(const Commit& /*commit*/) override {}

  void observe(const Features& features) override {
    drafter_.backend_.combine(Combine::kCopy, features.states, features.rows.last(1), state(), 0);
  }

  void begin_step(const Expansion& expansion) {
    // A round that is repeated may find no row to look from; see KvCache::last_position.
    const bool readable = cache_->length() > cache_->shortest_fork();
    first_ = end_ = first_node_ = readable ? rows_.grow({}, expansion) : rows_.rows();
    tops_.clear();
  }

  bool done() const { return end_ == rows_.rows(); }

  // Adds this session's next rows to a shared pass. A row needs its parent's output, so it stops
  // before the first row whose parent is in the same pass. Each row is a segment of its own, since
  // it sees only the target's history.
  void join(std::vector<Segment>& segments, std::vector<Token>& tokens) {
    const KfTree& tree = rows_.tree();
    in_pass_ = count_of(tokens);
    for (first_ = end_; end_ < tree.rows && tree.parent[end_] < first_; ++end_) {
      segments.push_back(cache_->last_position());
      tokens.push_back(tree.token[end_]);
    }
  }

  // Fills the second half of its rows of `pairs`.
  void give_states(Rows pairs) {
    const Rows own = slice(pairs, in_pass_, end_ - first_);
    const auto parents = std::span(rows_.tree().parent).subspan(first_, own.count);
    drafter_.backend_.combine(Combine::kCopy, first_ == 0 ? state() : outputs(),
                              first_ == 0 ? std::span<const int>() : parents, own, own.width / 2);
  }

  void keep_states(Rows states) {
    drafter_.backend_.combine(Combine::kCopy, slice(states, in_pass_, end_ - first_), {},
                              slice(outputs(), first_, end_ - first_), 0);
  }

  void keep_choices() {
    for (int at = 0; at < end_ - first_; ++at) tops_.push_back(drafter_.top(in_pass_ + at));
  }

  void expand(const Expansion& expansion) override {
    for (int at = 0; at < count_of(tops_); ++at) {
      expansion.offer(rows_.node(first_node_ + at), scores_of(tops_[at]),
                      drafter_.target_.choosable_tokens());
    }
  }

 private:
  Rows state() { return state_.rows(1, drafter_.target_.spec.hidden); }
  Rows outputs() { return outputs_.rows(kMaxTreeRows, drafter_.target_.spec.hidden); }

  AssistantDrafter& drafter_;
  const KvCache* cache_ = nullptr;
  Scratch state_;  // the target's, before the anchor
  DraftTree rows_;
  Scratch outputs_{drafter_.backend_};  // its own state after each of those rows

  int first_node_ = 0;            // the first row of the latest step
  std::vector<TopChoices> tops_;  // from that row on
  int first_ = 0;                 // the rows of the latest pass
  int end_ = 0;
  int in_pass_ = 0;  // where they start in it
};

std::unique_ptr<DraftSession> AssistantDrafter::open() {
  return std::make_unique<AssistantSession>(*this);
}

void AssistantDrafter::run_step(std::span<const Expansion> expansions, bool /*first*/) {
  std::vector<AssistantSession*> sessions;
  for (const Expansion& each : expansions) {
    sessions.push_back(&each.own<AssistantSession>());
    sessions.back()->begin_step(each);
  }
  const int scored =
      frequent_only_ ? frequent_tokens(expansions, &Expansion::tokens, target_.vocabulary) : 0;
  while (true) {
    std::erase_if(sessions, [](const AssistantSession* session) { return session->done(); });
    if (sessions.empty()) return;
    run_pass(sessions, scored);
  }
}

void AssistantDrafter::run_pass(std::span<AssistantSession* const> sessions, int scored) {
  std::vector<Segment> segments;
  std::vector<Token> tokens;
  for (AssistantSession* session : sessions) session->join(segments, tokens);
  const Rows embedded = embedded_.embedded(*target_.embedding, tokens);
  const Rows pairs = pairs_.rows(embedded.count, 2 * embedded.width);
  backend_.scale(embedded, target_.embedding_scale, embedded, false);
  backend_.combine(Combine::kCopy, embedded, {}, pairs, 0);
  for (AssistantSession* session : sessions) session->give_states(pairs);

  logits_ =
      decoder_.start(segments, embedded_.project(model_->narrow, pairs), {pairs.count, scored});
  const Rows states = embedded_.project(model_->widen, logits_.hidden);
  for (AssistantSession* session : sessions) session->keep_states(states);
  if (model_->centroids.matrix) clusters_ = pairs_.project(model_->centroids, logits_.hidden);
  backend_.finish();
  for (AssistantSession* session : sessions) session->keep_choices();
}

// The target's last layer of the same type, sliding or full.
void share_cache(Attention& attention, const LayerSpec& sizes, const Model& target) {
  const bool slides = sizes.window > 0;
  const char* type = slides ? "sliding" : "full";
  const auto owner = std::find_if(target.layers.rbegin(), target.layers.rend(), [&](auto& layer) {
    const auto* each = std::get_if<Attention>(&layer.mixer);
    return each != nullptr && (each->visibility.window > 0) == slides;
  });
  require_fit(owner != target.layers.rend(), "the drafter reads the keys of a ", type,
              " attention layer, but the target has none");
  const auto& shared = std::get<Attention>(owner->mixer);
  const KvShape shape = target.kv_groups[shared.cache_group].shape;
  require_fit(shape.heads == sizes.kv_heads && shape.head_size == sizes.head_size,
              "the drafter reads ", sizes.kv_heads, " key heads of ", sizes.head_size, " in ", type,
              " layers, but the target has ", shape.heads, " of ", shape.head_size);
  attention.cache_group = shared.cache_group;
  attention.cache_layer = shared.cache_layer;
  attention.visibility.window = std::min(sizes.window, shared.visibility.window);
}

void load_clusters(TensorSource& source, NamedIntegers& settings, AssistantModel& assistant) {
  const Spec& spec = assistant.model.spec;
  const int clusters = settings.take("clusters", 0, spec.vocabulary);
  assistant.clusters_used = settings.take("clusters_used", std::min(clusters, 1), clusters);
  if (clusters == 0) return;
  assistant.centroids = source.linear("centroids", clusters, spec.hidden);
  const std::string bytes = source.file().read("clustered");
  require(bytes.size() == spec.vocabulary * sizeof(Token), "the clusters must list every token");
  assistant.clustered.resize(spec.vocabulary);
  std::memcpy(assistant.clustered.data(), bytes.data(), bytes.size());
  check_tokens(assistant.clustered, spec.vocabulary);
}

}  // namespace

std::shared_ptr<AssistantModel> load_assistant(const NativeFile& file,
                                               std::shared_ptr<const Model> target,
                                               Backend& backend,
                                               const std::function<void()>& poll) {
  auto assistant = std::make_shared<AssistantModel>();
  Model& model = assistant->model;
  TensorSource source(file, backend, model, poll);
  load_constants(source, model);
  const Spec& spec = model.spec;
  NamedIntegers settings(file.read(kDrafterEntry));
  const int wide = settings.take("target_hidden", 1, 1 << 20);
  check_target_sizes(*target, wide, spec.vocabulary);

  assistant->narrow = source.linear("narrow", spec.hidden, 2 * wide);
  for (int index = 0; index < count_of(spec.layers); ++index) {
    Layer& layer =
        load_layer(source, model, "layers." + std::to_string(index) + ".", LayerKind::kQueriesOnly);
    auto* attention = std::get_if<Attention>(&layer.mixer);
    require(attention != nullptr, "an assistant's layers must be attention");
    share_cache(*attention, spec.layers[index], *target);
  }
  model.kv_groups = target->kv_groups;
  // The drafter's rows attend as if they stood at the history's last position, but RoPE treats them
  // as standing at the anchor's, which is one further.
  for (RopeTable& table : model.rope_tables) table.offset = 1;
  model.final_gain = source.vector("final_norm", spec.hidden);
  model.head = source.linear("head", spec.vocabulary, spec.hidden);
  assistant->widen = source.linear("widen", wide, spec.hidden);
  load_clusters(source, settings, *assistant);
  settings.check_none_left();
  source.check_all_used();
  assistant->target = std::move(target);
  return assistant;
}

std::shared_ptr<Drafter> make_assistant_drafter(const std::shared_ptr<const AssistantModel>& model,
                                                const std::shared_ptr<Backend>& backend,
                                                bool frequent_only) {
  return std::make_shared<AssistantDrafter>(model, backend, frequent_only);
}

}  // namespace kapitsa
