// Matrix products on one thread, for operands that are already in its cache. Large products go to torch's BLAS instead.
#pragma once

#include "common.h"

namespace icefall {

constexpr int64_t kColumnStep = 8;  // the result's width must be a multiple of this

// The left operand, with any strides.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;

  Strided transposed() const { return {data, column_stride, row_stride}; }
};

inline Strided rows_of(const float* data, int64_t row_stride) { return {data, row_stride, 1}; }

enum Store { kSet, kAdd };

namespace product_parts {

typedef float Eight __attribute__((vector_size(32)));

struct Operands {
  Strided a;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride, depth;
  Store mode;
};

// kRows × kVectors sums stay in registers over the whole depth.
template <class V, int kRows, int kVectors>
INLINE void tile(const Operands& p, int64_t row) {
  constexpr int kStep = sizeof(V) / sizeof(float);
  typedef V Unaligned __attribute__((aligned(4), may_alias));
  V sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = V{};
  const int64_t row_stride = p.a.row_stride, column_stride = p.a.column_stride, b_stride = p.b_stride;
  const float *a = p.a.data + row * row_stride, *b = p.b;
  for (int64_t left = p.depth; left > 0; --left, a += column_stride, b += b_stride) {
    V right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = *reinterpret_cast<const Unaligned*>(b + v * kStep);
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] += a[i / kVectors * row_stride] * right[i % kVectors];
  }
  const int64_t c_stride = p.c_stride;
  float* const c = p.c + row * c_stride;
  const bool add = p.mode == kAdd;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    Unaligned* to = reinterpret_cast<Unaligned*>(c + i / kVectors * c_stride + i % kVectors * kStep);
    *to = add ? *to + sums[i / kVectors][i % kVectors] : sums[i / kVectors][i % kVectors];
  }
}

template <class V, int kRows, int kVectors>
INLINE void tiles(const Operands& p, int64_t row, int64_t rows) {
  for (; row + kRows <= rows; row += kRows) tile<V, kRows, kVectors>(p, row);
  if constexpr (kRows > 1) tiles<V, (kRows > 4 ? 4 : kRows / 2), kVectors>(p, row, rows);
}

// All rows of the next kVectors vectors of columns. Returns how many columns that was.
template <class V, int kRows, int kVectors>
__attribute__((noinline)) int64_t panel(Operands p, int64_t rows) {
  constexpr int64_t kColumns = kVectors * sizeof(V) / sizeof(float), kMaxDepth = 320;
  alignas(64) float packed[kMaxDepth * kColumns];
  if (rows >= 48 && p.depth <= kMaxDepth && p.b_stride > kColumns) {  // strided rows would evict each other from L1
    for (int64_t k = 0; k < p.depth; ++k) std::memcpy(packed + k * kColumns, p.b + k * p.b_stride, 4 * kColumns);
    p.b = packed, p.b_stride = kColumns;
  }
  tiles<V, kRows, kVectors>(p, 0, rows);
  return kColumns;
}

}  // namespace product_parts

// c (rows × columns) = or += a (rows × depth) times b (depth × columns).
inline void product(int64_t rows, int64_t columns, int64_t depth, Strided a, const float* b, int64_t b_stride, float* c,
                    int64_t c_stride, Store mode) {
  using namespace product_parts;
  for (int64_t done = 0; done < columns;) {
    const Operands p{a, b + done, b_stride, c + done, c_stride, depth, mode};
    const int64_t vectors = (columns - done) / kWidth;
    if (vectors >= 3 && vectors % 2) {
      done += panel<Floats, 4, 3>(p, rows);
    } else if (vectors >= 2) {
      done += panel<Floats, 6, 2>(p, rows);
    } else {
      done += panel<std::conditional_t<(kWidth > kColumnStep), Eight, Floats>, 8, 1>(p, rows);
    }
  }
}

}  // namespace icefall
