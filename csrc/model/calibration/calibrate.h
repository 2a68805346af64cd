// Quantises a model's matrices to 4 bits, by what they do to some text.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/calibration/rounder.h"
#include "model/native_writer.h"

namespace kapitsa::calibration {

struct Job {
  // The writer has each as an unwritten q4g64 with an unwritten rotation, and all else complete.
  std::vector<Original> originals;
  // The writer has this one complete, since the pass may need it as its embedding. It is then
  // written again, as q6g64.
  std::optional<Original> head;
  std::vector<std::vector<Token>> texts;
  int threads = 1;
  std::string isa = {};                        // as in cpu::make_backend
  std::function<void(double share)> progress;  // from 0 to 1; it may throw to abandon the job
};

// All of the text goes through the model in one pass. Each matrix is rounded when the pass reaches
// it, for the input that it then gets, and is let go afterwards. So the model is never in memory
// whole, later layers see the errors of earlier ones, and no family needs code here.
//
// The bytes depend on the weights, the text and the build, and not on the threads.
void round_to_four_bits(NativeWriter& writer, const Job& job);

// Writes some rows of a tensor, on all threads.
void write_rounded(NativeWriter& writer, int tensor, const Rounder& rounder, int first, int count,
                   cpu::ThreadPool& pool);

}  // namespace kapitsa::calibration
