// The two passes of a softmax over one row. A NaN in the row is skipped by the first and spoils the second.
#pragma once

#include "simd.h"

namespace icefall {

template <class Real>
Real row_max(const Real* row, int64_t size) {
  Vec<Real> peak = broadcast(-kInfinity<Real>);
  for_vectors<Real>(size, [&](int64_t v, int64_t count) { peak = vmax(load(row + v, count, -kInfinity<Real>), peak); });
  return max_lanes(peak);
}

template <class Real>
Real sum_of_exp(const Real* row, int64_t size, Real peak) {
  Vec<Real> sum{};
  for_vectors<Real>(size,
                    [&](int64_t v, int64_t count) { sum += vexp(load(row + v, count, -kInfinity<Real>) - peak); });
  return sum_lanes(sum);
}

}  // namespace icefall
