#pragma once

#include <span>

#include "backend/backend.h"

namespace kapitsa {

inline constexpr float kLeastAgreement = 1e-6F;  // see take_values

struct RowCopy {
  const float* from;
  float* to;
};

// A backend's operations for a model whose residual is several streams side by side, and for the
// n-gram layer that adds to them. The rules of Backend hold for them.
class StreamOps {
 public:
  virtual ~StreamOps() = default;

  // The RMS norm of each stream by itself, with its own part of `gain`. `out` may be `state`.
  virtual void norm(Rows state, int streams, const float* gain, float epsilon, Rows out) = 0;

  // out = the sum over the streams of sigmoid(gates) * values. It may change `values`.
  virtual void gated_sum(Rows values, Rows gates, Rows out) = 0;

  // Each stream gains 2 * sigmoid(its share) * branch.
  virtual void add_shares(Rows branch, Rows shares, Rows state) = 0;

  // Each stream's key becomes sigmoid(sign(s) * sqrt(max(|s|, kLeastAgreement))) * value, where
  // s = key . query / sqrt(their width).
  virtual void take_values(Rows keys, Rows queries, Rows values) = 0;

  // No copy may write what another reads or writes.
  virtual void copy_rows(std::span<const RowCopy> copies, int width) = 0;

  // state += taken + silu(the sum over taps of weights[tap] * input). `inputs` has each row's taps.
  virtual void add_convolution(const float* weights, std::span<const float* const> inputs,
                               Rows taken, Rows state) = 0;

  // Where this backend's stash has a row's record, of so many floats.
  virtual float* record(const RecurrentLayer& layer, const Segment& segment, int row,
                        int floats) const = 0;

  // Rows that the host may fill at once, for the next operation to read.
  virtual Rows host_rows(int count, int width) = 0;
};

}  // namespace kapitsa
