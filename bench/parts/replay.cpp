// Replays real replies through the real engine, against measured times. See bench/replay.py.
//
//   replay time MODEL ISA THREADS > COSTS
//   replay run TARGET DRAFT PROMPTS FOLDER TARGET_COSTS DRAFT_COSTS MODE TOKENS
//
// MODE is record, default, context, or a number of rows to which both drafters are pinned.
//
// What each model chose after each run of tokens is kept in FOLDER. The draft model is run for what
// is not there yet. The target is run only by "record", with large trees; in a replay, a row that
// was not recorded is off the accepted path, and only gives the context drafter less to recycle.
#include <algorithm>
#include <cctype>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <sstream>
#include <unordered_map>

#include "backend/cpu/cpu_backend.h"
#include "base/mix.h"
#include "draft/context_drafter.h"
#include "draft/model_drafter.h"
#include "engine/engine.h"
#include "engine/scorer.h"
#include "kflash/tree.h"
#include "model/builder.h"
#include "scripted_model.h"

namespace {

using namespace kapitsa;
using kapitsa::testing::ScriptedBackend;

constexpr std::array kContexts = {64, 1024};
constexpr int kTimedRows = 32;
constexpr int kSamples = 5;
constexpr int kRecordedRows = 24;

void read_up_to(Scorer& scorer, std::span<const Token> tokens, int& known, int length) {
  while (known < length) {
    const int count = std::min(256, length - known);
    scorer.read(tokens.subspan(known, count), 0);
    known += count;
  }
}

void print_times(const std::string& path, const std::string& isa, int threads) {
  const std::shared_ptr<Backend> backend = cpu::make_backend(threads, isa);
  Scorer scorer(load_model(NativeFile(path), *backend), backend);
  const std::vector<Token> filler(kContexts.back(), 100);
  int known = 0;
  for (const int context : kContexts) {
    read_up_to(scorer, filler, known, context);
    for (int sample = 0; sample < kSamples; ++sample) {
      for (KfTree tree = {}; tree.rows < kTimedRows;) {
        add_row(tree, 100 + tree.rows, (tree.rows + 1) / 2 - 1);
        const double started = steady_ms();
        scorer.branch(tree);
        std::cout << steady_ms() - started << '\n';
      }
    }
  }
}

// Takes the samples in turn, so that a pass has the jitter of a real one.
class Costs {
 public:
  explicit Costs(const std::string& path) {
    std::ifstream file(path);
    for (double ms = 0; file >> ms;) ms_.push_back(ms);
  }

  double next(int rows, int context) {
    const int timed = std::min(rows, kTimedRows);
    const size_t at = passes_++ % kSamples * kTimedRows + timed - 1;
    const double depth = double(context - kContexts[0]) / (kContexts[1] - kContexts[0]);
    return std::lerp(ms_.at(at), ms_.at(at + kSamples * kTimedRows), depth) * rows / timed;
  }

 private:
  std::vector<double> ms_;
  size_t passes_ = 0;
};

// The prompt and its reply so far, with a hash of each start of it.
struct Text {
  std::vector<Token> tokens;
  std::vector<uint64_t> hashes = {1};

  void append(std::span<const Token> more) {
    for (const Token token : more) {
      tokens.push_back(token);
      hashes.push_back(mix(hashes.back(), token));
    }
  }

  uint64_t hash(const Segment& pass, int row) const {
    if (pass.tree == nullptr) return hashes[pass.history + row + 1];
    if (row < 0) return hashes[pass.history];
    return mix(hash(pass, pass.tree->parent[row]), pass.tree->token[row]);
  }
};

class RecordedModel {
 public:
  RecordedModel(const std::string& path, const std::string& memory, const std::string& costs,
                bool may_run, const Text& text, double& now)
      : file_(path), memory_(memory), costs_(costs), may_run_(may_run), text_(text) {
    std::ifstream in(memory_, std::ios::binary);
    for (Entry entry = {}; in.read(reinterpret_cast<char*>(&entry), sizeof entry);) {
      known_[entry.hash] = entry.top;
    }
    model = ScriptedBackend::model(Spec::parse(file_.read("spec")).vocabulary,
                                   Vocabulary(file_.read("vocabulary")));
    backend->on_pass = [this, &now](const Segment& pass) {
      now += costs_.next(pass.count, pass.history);
    };
    backend->choices = [this](const Segment& pass, int row) {
      ++rows;
      const uint64_t hash = text_.hash(pass, row);
      if (!known_.contains(hash) && may_run_) run(pass, row);
      if (known_.contains(hash)) return known_[hash];
      ++unknown_rows;
      return testing::only(kNoToken);
    };
  }

  void begin_text() { scorer_.reset(); }

  std::shared_ptr<Model> model;
  std::shared_ptr<ScriptedBackend> backend = std::make_shared<ScriptedBackend>();
  int rows = 0;
  int unknown_rows = 0;

 private:
  struct Entry {
    uint64_t hash;
    TopChoices top;
  };

  void run(Segment pass, int row) {
    KfTree last = {};
    if (pass.tree == nullptr) {
      add_row(last, text_.tokens[pass.history + row], -1);
      pass = {.blocks = {}, .history = pass.history + row, .tree = &last};
    }
    if (!real_) real_ = load_model(file_, *cpu_);
    if (!scorer_) scorer_.emplace(real_, cpu_), scored_ = 0;
    read_up_to(*scorer_, text_.tokens, scored_, pass.history);
    const Logits logits = scorer_->branch(*pass.tree);
    std::ofstream out(memory_, std::ios::binary | std::ios::app);
    for (int at = 0; at < pass.tree->rows; ++at) {
      const Entry entry = {text_.hash(pass, at), logits.top[at]};
      if (!known_.emplace(entry.hash, entry.top).second) continue;
      out.write(reinterpret_cast<const char*>(&entry), sizeof entry);
    }
  }

  NativeFile file_;
  std::string memory_;
  Costs costs_;
  bool may_run_;
  const Text& text_;
  std::unordered_map<uint64_t, TopChoices> known_;
  std::shared_ptr<Backend> cpu_ = cpu::make_backend(0);
  std::shared_ptr<Model> real_;
  std::optional<Scorer> scorer_;
  int scored_ = 0;
};

// PROMPTS has the end tokens on its first line, and then a line of ids for each prompt. Prints for
// each reply its tokens after the first and their time, and last the share of unrecorded rows.
void replay(std::span<const std::string> words) {
  const std::string& mode = words[6];
  Text text;
  double now = 0;
  RecordedModel target(words[0], words[3] + "/target", words[4], mode == "record", text, now);
  RecordedModel draft(words[1], words[3] + "/draft", words[5], true, text, now);
  std::vector drafters = {make_context_drafter()};
  if (mode != "context")
    drafters.push_back(make_model_drafter(*target.model, draft.model, draft.backend));
  Engine engine(target.model, target.backend, drafters, 1 << 14, [&now] { return now; });
  engine.budget().set_wide(cpu::make_backend(1)->row_counts(false).wide);

  std::ifstream prompts(words[2]);
  Request request;
  request.max_tokens = std::stoi(words[7]);
  if (mode == "record") request.rows = kRecordedRows;
  if (std::isdigit(mode[0]) != 0) request.rows = std::stoi(mode);
  for (std::string line; std::getline(prompts, line);) {
    std::istringstream ids(line);
    request.prompt.assign(std::istream_iterator<Token>(ids), {});
    if (request.end_tokens.empty()) {
      request.end_tokens = request.prompt;
      continue;
    }
    text = {};
    text.append(request.prompt);
    target.begin_text();
    draft.begin_text();
    const Engine::Id id = engine.add(request);
    while (engine.busy()) {
      engine.step();
      text.append(engine.take(id).tokens);
    }
    const Progress progress = engine.take(id).progress;
    std::cout << text.tokens.size() - request.prompt.size() - 1 << ' '
              << progress.last_token_ms - progress.first_token_ms << '\n';
    engine.cancel(id);
  }
  std::cout << double(target.unknown_rows) / target.rows << '\n';
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  if (words.at(0) == "time") {
    print_times(words.at(1), words.at(2), std::stoi(words.at(3)));
  } else {
    replay(std::span(words).subspan(1));
  }
}
