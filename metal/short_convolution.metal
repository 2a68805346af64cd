// The gated short convolution over chains and trees, and its commit. A thread takes one channel of
// one segment through all rows, so it reads only what it has written itself.
#include "metal/common.h"

// A channel's latest products, the newest first.
struct Products {
  float back[kMostConvolutionTaps];
};

INLINE void append(thread Products& products, float product) {
  UNROLL for (int at = kMostConvolutionTaps - 1; at > 0; --at) {
    products.back[at] = products.back[at - 1];
  }
  products.back[0] = product;
}

KERNEL(short_convolution, ShortConvolutionArguments) {
  const int channel = thread_number(group.x, simd, lane);
  const int channels = args.channels;
  if (channel >= channels) return;
  const int kept = args.taps - 1;

  Products weights;
  Products history;
  UNROLL for (int at = 0; at < kMostConvolutionTaps; ++at) {
    weights.back[at] = at <= kept ? args.weights[(kept - at) * channels + channel] : 0.0f;
    history.back[at] = at < kept ? args.history[(kept - 1 - at) * channels + channel] : 0.0f;
  }
  for (int at = 0; at < args.pending_count; ++at) {
    append(history, args.stash[args.pending[at] * channels + channel]);
  }

  for (int at = 0; at < args.out.count; ++at) {
    device const float* gates = row_of(args.in, at) + channel;
    const float product = gates[0] * gates[2 * channels];
    Products inputs;
    if (args.parents == nullptr) {
      append(history, product);
      UNROLL for (int back = 0; back < kMostConvolutionTaps; ++back) {
        inputs.back[back] = history.back[back];
      }
    } else {
      int row = args.first_row + at;
      args.stash[row * channels + channel] = product;
      int found = 0;  // of the row and its ancestors; the history has the rest
      UNROLL for (int back = 0; back < kMostConvolutionTaps; ++back) {
        inputs.back[back] = 0.0f;
        if (row >= 0 && back <= kept) {
          inputs.back[back] = args.stash[row * channels + channel];
          row = args.parents[row];
          found = back + 1;
        }
        UNROLL for (int old = 0; old < back; ++old) {
          if (old == back - found) inputs.back[back] = history.back[old];
        }
      }
    }
    float sum = args.bias != nullptr ? args.bias[channel] : 0.0f;
    UNROLL for (int back = kMostConvolutionTaps - 1; back >= 0; --back) {
      if (back <= kept) sum = fma(weights.back[back], inputs.back[back], sum);
    }
    row_of(args.out, at)[channel] = gates[channels] * sum;
  }

  UNROLL for (int at = 0; at < kMostConvolutionTaps; ++at) {
    if (at < kept) args.history[(kept - 1 - at) * channels + channel] = history.back[at];
  }
}
