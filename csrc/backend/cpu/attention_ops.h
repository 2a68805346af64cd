#pragma once

#include <functional>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv_ops.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// Stores new keys and values, if there are any, and attends. Threads divide it by head and by
// query, and with 8 bits also by split.
class AttentionOps {
 public:
  AttentionOps(const Kernels& kernels, ThreadPool& pool, KvOps& kv)
      : kernels_(kernels), pool_(pool), kv_(kv), scratch_(pool.threads()) {}

  // Runs the job that writes the output, which lets other jobs share its hand-over.
  using Finisher = std::function<void(const Stage& last)>;

  // Leaves out the gate.
  void attend(const KvLayer& cache, const AttentionInputs& in, Rows out,
              const Finisher& finisher = {});

 private:
  struct Call;

  // Consecutive queries of one segment and KV head, counted row by row and within a row head by
  // head.
  struct QueryRun {
    const Segment* segment;
    int input_row;  // where the segment starts in the pass
    int kv_head;
    int first;
    int count;
  };

  void plan_runs(const Call& call, int most_queries, int pieces);
  template <typename Task>
  void finish(const Call& call, int tasks, const Task& task);
  template <typename Task>
  void for_each_run(const Call& call, const Task& task);
  void attend_in_floats(const Call& call);
  void attend_in_integers(const Call& call);
  Q8Task begin_task(const Call& call, const QueryRun& run, int thread) const;
  void attend_whole(const Call& call, const QueryRun& run, int thread) const;
  void attend_in_pieces(const Call& call, int splits, int pieces);

  const Kernels& kernels_;
  ThreadPool& pool_;
  KvOps& kv_;
  std::vector<QueryRun> runs_;
  ThreadScratch scratch_;
  ThreadScratch parts_{1};  // of all runs, while threads divide their splits
};

}  // namespace kapitsa::cpu
