#include "model/calibration/calibrate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "model/builder.h"
#include "model/decoder.h"

namespace kapitsa::calibration {
namespace {

// Stands in the model for a matrix that the pass has yet to reach.
struct Unrounded final : Matrix {
  Unrounded(const Original& from, int parts) : Matrix(from.shape, parts), original(&from) {}
  const Original* original;
};

// A layer's keys and values are dead once the one pass has left it, unless a later layer reads
// them.
void reuse_one_cache_layer(Model& model) {
  if (std::ranges::any_of(model.spec.layers,
                          [](const LayerSpec& layer) { return layer.kv_source > 0; }))
    return;
  for (KvGroup& group : model.kv_groups) group.shape.layers = 1;
  for (Layer& layer : model.layers) {
    if (auto* attention = std::get_if<Attention>(&layer.mixer)) attention->cache_layer = 0;
  }
}

class Calibrator {
 public:
  Calibrator(NativeWriter& writer, const Job& job)
      : writer_(writer),
        job_(job),
        kernels_(*cpu::find_isa(job.isa).kernels),
        pool_(job.threads),
        backend_(
            cpu::make_backend(job.threads, job.isa, std::bind_front(&Calibrator::on_input, this))) {
    for (const Original& original : job.originals) all_bytes_ += original.shape.bytes();
    if (job.head) all_bytes_ += job.head->shape.bytes();
  }

  void run() {
    const std::shared_ptr<Model> model = unrounded_model();
    reuse_one_cache_layer(*model);
    KvPool blocks(backend_, model->kv_groups);
    std::vector<SequenceCache> caches;
    caches.reserve(job_.texts.size());
    std::vector<Segment> segments;
    std::vector<Token> tokens;
    for (const std::vector<Token>& text : job_.texts) {
      require(!text.empty() && std::ranges::min(text) >= 0 &&
                  std::ranges::max(text) < model->spec.vocabulary,
              "a calibration text is empty, or has a token that the model lacks");
      segments.push_back(caches.emplace_back(blocks, model->recurrent_bytes).chain(count_of(text)));
      tokens.insert(tokens.end(), text.begin(), text.end());
    }
    // Asking for the head's input takes every row through every other matrix.
    Scratch output(*backend_);
    const Capture last = {count_of(model->layers),
                          output.rows(count_of(tokens), model->spec.hidden), 0};
    Decoder(model, backend_).start(segments, tokens, {.captures = {&last, 1}});
    if (job_.head) round_head(*job_.head, last.out);
  }

 private:
  std::shared_ptr<Model> unrounded_model() {
    const NativeFile file = writer_.written();
    return load_model(file, *backend_, {},
                      [&](const std::string& name, int parts) -> std::shared_ptr<const Matrix> {
                        const auto found = std::ranges::find(job_.originals, name, &Original::name);
                        if (found == job_.originals.end())
                          return file.load_matrix(name, parts, *backend_);
                        return std::make_shared<Unrounded>(*found, parts);
                      });
  }

  void on_input(Rows in, std::span<cpu::Product> products) {
    std::vector<const Unrounded*> matrices;
    for (const cpu::Product& product : products) {
      const auto* matrix = dynamic_cast<const Unrounded*>(product.projection.matrix);
      if (matrix != nullptr && std::ranges::count(matrices, matrix) == 0)
        matrices.push_back(matrix);
    }
    if (matrices.empty()) return;
    loaded_.clear();
    round(in, matrices, products, DType::kQ4G64);

    const NativeFile file = writer_.written();
    for (const Unrounded* matrix : matrices) {
      loaded_.push_back(file.load_matrix(matrix->original->name, matrix->parts(), *backend_));
      for (cpu::Product& product : products) {
        if (product.projection.matrix == matrix) product.projection.matrix = loaded_.back().get();
      }
    }
  }

  void round_head(const Original& head, Rows in) {
    writer_.retype(writer_.number_of(head.name), DType::kQ6G64);
    writer_.add_tensor(head.name + kRotationSuffix, {DType::kF32, 1, in.width});
    const Unrounded matrix(head, 1);
    round(in, std::array{&matrix}, {}, DType::kQ6G64);
  }

  void round(Rows in, std::span<const Unrounded* const> matrices,
             std::span<const cpu::Product> products, DType type) {
    std::vector<float> sizes(in.width);
    for (const Unrounded* matrix : matrices) add_column_squares(*matrix->original, sizes);
    for (float& size : sizes) size = std::sqrt(size);
    InputStatistics statistics(in, sizes, kernels_, pool_);
    for (const Unrounded* matrix : matrices) {
      writer_.write_rows(writer_.number_of(matrix->original->name + kRotationSuffix), 0,
                         DType::kF32, std::as_bytes(std::span(statistics.factors())));
    }

    const int parts = matrices[0]->parts();
    for (int part = 0; part < parts; ++part) {
      const auto used = std::ranges::find(products, part, &cpu::Product::part);
      const std::vector<Feedback> feedback = parts == 1 ? statistics.feedback()
                                             : used == products.end()
                                                 ? statistics.feedback(0, 0)
                                                 : statistics.feedback(used->first_row, used->rows);
      for (const Unrounded* matrix : matrices) {
        const Original& original = *matrix->original;
        write_rounded(writer_, writer_.number_of(original.name),
                      {&kernels_, &original, type, statistics.factors(), feedback},
                      part * matrix->part_rows(), matrix->part_rows(), pool_);
        done_bytes_ += original.shape.bytes() / parts;
        job_.progress(static_cast<double>(done_bytes_) / static_cast<double>(all_bytes_));
      }
    }
  }

  NativeWriter& writer_;
  const Job& job_;
  const cpu::Kernels& kernels_;
  cpu::ThreadPool pool_;
  std::shared_ptr<Backend> backend_;
  std::vector<std::unique_ptr<Matrix>> loaded_;  // for the latest input
  int64_t all_bytes_ = 0;
  int64_t done_bytes_ = 0;
};

}  // namespace

void round_to_four_bits(NativeWriter& writer, const Job& job) { Calibrator(writer, job).run(); }

void write_rounded(NativeWriter& writer, int tensor, const Rounder& rounder, int first, int count,
                   cpu::ThreadPool& pool) {
  pool.run_throwing(static_cast<int>(ceil_div(count, cpu::kStrip)), [&](int index, int /*thread*/) {
    const int done = index * cpu::kStrip;
    const MatrixShape strip = {rounder.type, std::min(cpu::kStrip, count - done),
                               rounder.original->shape.cols};
    std::vector<std::byte> bytes(strip.bytes());
    std::byte* scales = &bytes[strip.rows * strip.value_bytes_per_row()];
    rounder(first + done, strip.rows, bytes.data(), scales);
    writer.write_planes(tensor, first + done, strip.rows, bytes.data(), scales);
  });
}

}  // namespace kapitsa::calibration
