#pragma once

#include <algorithm>

#include "draft/drafter.h"
#include "model/scratch.h"

namespace kapitsa {

// The target's features for the positions that a drafter has not read yet. Reading many at once
// costs little more than reading one, so a drafter that the budget passes over is nearly free.
class FeatureQueue {
 public:
  static constexpr int kCapacity = 64;

  FeatureQueue(Backend& backend, int width) : backend_(backend), memory_(backend), width_(width) {}

  int size() const { return size_; }
  Rows rows() { return slice(memory_.rows(kCapacity, width_), 0, size_); }
  std::span<const Token> tokens() const { return std::span(tokens_).first(size_); }

  // `drain` is called whenever the queue is full, and must drop some rows.
  template <typename Drain>
  void push(const Features& features, Drain drain) {
    for (int done = 0; done < count_of(features.rows);) {
      if (size_ == kCapacity) drain();
      const int count = std::min(kCapacity - size_, count_of(features.rows) - done);
      std::copy_n(features.tokens.begin() + done, count, tokens_.begin() + size_);
      size_ += count;
      backend_.combine(Combine::kCopy, features.states, features.rows.subspan(done, count),
                       slice(rows(), size_ - count, count), 0);
      done += count;
    }
  }

  void clear() { size_ = 0; }

  // The rows of several queues, end to end. `memory` is used if there is more than one.
  static Rows all_rows(std::span<FeatureQueue* const> queues, Scratch& memory) {
    if (queues.size() == 1) return queues[0]->rows();
    int count = 0;
    for (const FeatureQueue* queue : queues) count += queue->size_;
    const Rows all = memory.rows(count, queues[0]->width_);
    for (int done = 0; FeatureQueue* queue : queues) {
      queue->backend_.combine(Combine::kCopy, queue->rows(), {}, slice(all, done, queue->size_), 0);
      done += queue->size_;
    }
    return all;
  }

  void keep_last() {
    if (size_ <= 1) return;
    backend_.combine(Combine::kCopy, slice(rows(), size_ - 1, 1), {}, slice(rows(), 0, 1), 0);
    tokens_[0] = tokens_[size_ - 1];
    size_ = 1;
  }

  void save(ArchiveWriter& archive) {
    archive.put_list(tokens());
    archive.put_list<float>({rows().data, static_cast<size_t>(size_) * width_});
  }

  void load(ArchiveReader& archive) {
    const std::vector<Token> tokens = archive.get_list<Token>();
    const std::vector<float> values = archive.get_list<float>();
    require(tokens.size() <= kCapacity && values.size() == tokens.size() * width_,
            "the saved features do not fit");
    size_ = count_of(tokens);
    std::ranges::copy(tokens, tokens_.begin());
    std::ranges::copy(values, rows().data);
  }

 private:
  Backend& backend_;
  Scratch memory_;
  int width_;
  int size_ = 0;
  std::array<Token, kCapacity> tokens_ = {};
};

}  // namespace kapitsa
