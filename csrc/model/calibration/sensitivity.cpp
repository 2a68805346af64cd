#include "model/calibration/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "model/builder.h"
#include "model/decoder.h"

namespace kapitsa::calibration {
namespace {

using Matrices = std::map<std::string, std::shared_ptr<const Matrix>>;

// Nobody samples after a text's first tokens, and the logits there are erratic.
constexpr int kUnscored = 4;

// A token that the reference finds unlikely adds next to nothing, so it keeps only its top choices,
// and all others count as one.
double divergence(const TopChoices& reference, const TopChoices& top,
                  std::span<const float> logits) {
  double sum = 0;
  double reference_rest = 1;
  double rest = 1;
  for (int rank = 0; rank < kTopChoices && reference.token[rank] != kNoToken; ++rank) {
    const double expected = reference.logit[rank] - reference.log_total;
    const double actual = logits[reference.token[rank]] - top.log_total;
    sum += std::exp(expected) * (expected - actual);
    reference_rest -= std::exp(expected);
    rest -= std::exp(actual);
  }
  constexpr double kNoise = 1e-5;
  if (reference_rest > kNoise && rest > kNoise)
    sum += reference_rest * std::log(reference_rest / rest);
  return std::isfinite(sum) && sum > 0 ? sum : 0;
}

class Trials {
 public:
  Trials(const NativeWriter& writer, const Job& job)
      : job_(job), file_(writer.written()), backend_(cpu::make_backend(job.threads, job.isa)) {
    for_each_row(matrices_,
                 [&](const Logits& logits, int row) { reference_.push_back(logits.top[row]); });
  }

  // Adds up the square roots of the rows' KL, so that a few rows with a large one cannot decide.
  double divergence_with_six_bits(std::span<const int> candidate) {
    Matrices matrices = matrices_;
    const auto backend = cpu::make_backend(job_.threads, job_.isa);  // whose memory goes with it
    for (const int index : candidate) {
      const Original& original = job_.originals[index];
      const Matrix& narrow = *matrices.at(original.name);
      const auto [type, rows, cols] = narrow.shape();
      std::unique_ptr<Matrix> wide =
          backend->load_matrix({DType::kQ6G64, rows, cols}, narrow.parts(),
                               Rounder{cpu::find_isa(job_.isa).kernels,
                                       &original,
                                       DType::kQ6G64,
                                       {narrow.rotation().factors, static_cast<size_t>(cols)},
                                       {}});
      file_.load_rotation(original.name, *wide, *backend);
      matrices[original.name] = std::move(wide);
    }
    double sum = 0;
    size_t next = 0;
    for_each_row(matrices, [&](const Logits& logits, int row) {
      sum += std::sqrt(divergence(reference_[next++], logits.top[row], logits[row]));
    });
    return sum * sum;
  }

 private:
  // Of the texts' logits. What `matrices` lacks is loaded into it.
  template <typename Visit>
  void for_each_row(Matrices& matrices, Visit visit) {
    const auto model = load_model(file_, *backend_, {}, [&](const std::string& name, int parts) {
      if (!matrices.contains(name)) matrices[name] = file_.load_matrix(name, parts, *backend_);
      return matrices[name];
    });
    KvPool blocks(backend_, model->kv_groups);
    Decoder decoder(model, backend_);
    for (const std::vector<Token>& text : job_.texts) {
      const int wanted = std::max(1, count_of(text) - kUnscored);
      SequenceCache cache(blocks, model->recurrent_bytes);
      const Logits logits = decoder.forward(cache.chain(count_of(text)), text, wanted);
      for (int row = 0; row < wanted; ++row) visit(logits, row);
    }
  }

  const Job& job_;
  NativeFile file_;
  std::shared_ptr<Backend> backend_;
  Matrices matrices_;
  std::vector<TopChoices> reference_;
};

int64_t extra_bytes(const Job& job, std::span<const int> candidate) {
  int64_t bytes = 0;
  for (const int index : candidate) {
    const auto [type, rows, cols] = job.originals.at(index).shape;
    bytes += MatrixShape{DType::kQ6G64, rows, cols}.bytes() -
             MatrixShape{DType::kQ4G64, rows, cols}.bytes();
  }
  return bytes;
}

// The originals of the candidates that are worth a trial, those with the most KL for a byte first.
std::vector<int> by_worth(const NativeWriter& writer, const Job& job,
                          std::span<const std::vector<int>> candidates, int64_t spare_bytes) {
  Trials trials(writer, job);
  std::vector<std::pair<double, std::span<const int>>> tried;
  for (int index = 0; index < count_of(candidates); ++index) {
    // Small matrices have the most error for their size, so the largest are seldom chosen.
    if (extra_bytes(job, candidates[index]) <= spare_bytes / 2)
      tried.emplace_back(trials.divergence_with_six_bits(candidates[index]), candidates[index]);
    job.progress(static_cast<double>(index + 1) / count_of(candidates));
  }
  // Any change makes later layers round their inputs differently. That adds about the same KL to
  // every trial, and would put the smallest candidates first.
  double noise = INFINITY;
  for (const auto& [kl, candidate] : tried) noise = std::min(noise, kl);
  std::multimap<double, std::span<const int>, std::greater<>> ranked;
  for (const auto& [kl, candidate] : tried)
    ranked.emplace((kl - noise) / static_cast<double>(extra_bytes(job, candidate)), candidate);
  std::vector<int> originals;
  for (const auto& [worth, candidate] : ranked)
    originals.insert(originals.end(), candidate.begin(), candidate.end());
  return originals;
}

}  // namespace

void widen_most_sensitive(NativeWriter& writer, const Job& job,
                          std::span<const std::vector<int>> candidates, int64_t spare_bytes) {
  const NativeFile file = writer.written();
  cpu::ThreadPool pool(job.threads);
  for (const int index : by_worth(writer, job, candidates, spare_bytes)) {
    const int64_t bytes = extra_bytes(job, {&index, 1});
    if (bytes > spare_bytes) continue;
    spare_bytes -= bytes;
    const Original& original = job.originals[index];
    std::vector<float> factors(original.shape.cols);
    std::memcpy(factors.data(), file.read(original.name + kRotationSuffix).data(),
                factors.size() * sizeof(float));
    write_rounded(writer, writer.retype(writer.number_of(original.name), DType::kQ6G64),
                  {cpu::find_isa(job.isa).kernels, &original, DType::kQ6G64, factors, {}}, 0,
                  original.shape.rows, pool);
  }
}

}  // namespace kapitsa::calibration
