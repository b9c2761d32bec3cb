// Multiplying gradients by their utterances' weights. A weight of 0 leaves the utterance out: it gives 0 even for NaN.
#pragma once

#include "packs.h"

namespace icefall {

template <class Real>
struct Weigh {
  const Real *occupancy, *weights;  // (B, size), (B,)
  int64_t weights_stride, B, size;
  double sign, negligible;
  Real* out;
};

template <class Real>
struct WeighNodes {
  const Real *arc_grads, *weights;  // (rows, N), (B,)
  int64_t weights_stride;
  const int64_t *utterances, *am_rows;  // (N,)
  int64_t rows, N;
  Real* out;
  int64_t* used_am_rows;  // -1 where neither the token nor blank has a gradient
};

template <class Real>
__device__ void weigh_items(const Weigh<Real>& p) {
  FOR_ITEM(i, p.B * p.size) {
    const Real weight = Real(p.sign) * p.weights[i / p.size * p.weights_stride], occupancy = p.occupancy[i];
    p.out[i] = weight == 0 ? 0 : (occupancy <= Real(p.negligible) ? 0 : occupancy) * weight;
  }
}

template <class Real>
KERNEL weigh_kernel(const Weigh<Real> p) {
  weigh_items(p);
}

template <class Real>
KERNEL weigh_nodes_kernel(const WeighNodes<Real> p) {
  FOR_ITEM(n, p.N) {
    const Real weight = p.weights[p.utterances[n] * p.weights_stride];
    bool used = false;
    for (int64_t row = 0; row < p.rows; ++row) {
      const Real grad = p.out[row * p.N + n] = weight == 0 ? 0 : p.arc_grads[row * p.N + n] * weight;
      used |= row < 2 && grad != 0;
    }
    p.used_am_rows[n] = used ? p.am_rows[n] : -1;
  }
}

template <class Real>
int run(const Weigh<Real>& p) {
  return launch_items(weigh_kernel<Real>, p.B * p.size, p);
}
template <class Real>
int run(const WeighNodes<Real>& p) {
  return launch_items(weigh_nodes_kernel<Real>, p.N, p);
}

}  // namespace icefall
