// What the encoder's kernels share. Every array is contiguous float32, with one row per frame and no padded frames.
#pragma once

#include "runtime.h"
#include "simd.h"

namespace icefall {

constexpr int64_t kWidth = kLanes<float>;

// A few pieces per thread, so that a thread which is held up delays the others only a little.
inline int64_t piece_size(int64_t count) {
  const int64_t pieces = thread_count == 1 ? 1 : 4 * thread_count;
  return std::max<int64_t>(1, (count + pieces - 1) / pieces);
}

// Runs body(row) for each row.
template <class Body>
int for_rows(int64_t rows, const Body& body) {
  return parallel_for(rows, piece_size(rows), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

INLINE void add_to(float* to, Floats value, int64_t count = kWidth) { store(to, load(to, count) + value, count); }

inline void add_row(float* to, const float* from, int64_t size) {
  for_vectors<float>(size, [&](int64_t i, int64_t n) { add_to(to + i, load(from + i, n), n); });
}

// Runs body(begin, end, sums) over pieces of [0, count). Each piece adds to its own `size` zeros, and `total` gets
// their sum in a fixed order, so the result does not depend on which thread ran what.
template <class Body>
int sum_pieces(int64_t count, int64_t size, float* total, const Body& body) try {
  const int64_t grain = piece_size(count), pieces = (count + grain - 1) / grain, stride = round_up(size, 16);
  Scratch<float> sums(pieces * stride);
  const int status = parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    float* own = sums + begin / grain * stride;
    std::fill_n(own, size, 0.f);
    body(begin, end, own);
  });
  return status | parallel_for(size, 16384, [&](int64_t begin, int64_t end) {
           std::fill(total + begin, total + end, 0.f);
           for (int64_t piece = 0; piece < pieces; ++piece)
             add_row(total + begin, sums + piece * stride + begin, end - begin);
         });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// Runs body(row, sums) for each row; see sum_pieces.
template <class Body>
int sum_rows(int64_t rows, int64_t size, float* total, const Body& body) {
  return sum_pieces(rows, size, total, [&](int64_t begin, int64_t end, float* sums) {
    for (int64_t row = begin; row < end; ++row) body(row, sums);
  });
}

// A dropout mask as a hash of (seed, position), so the backward pass computes it again instead of storing it.
// `row_ids` gives each row's place in the padded batch, which makes the mask the same with and without padding.
class DropoutMask {
  const uint32_t threshold_, offset_, key_;
  const float scale_;
  const int64_t* const row_ids_;
  const int64_t width_;

 public:
  DropoutMask(double rate, int64_t seed, const int64_t* row_ids, int64_t width)
      : threshold_(static_cast<uint32_t>(rate * 0x1p31)),
        offset_(static_cast<uint32_t>(seed)),
        key_(static_cast<uint32_t>(seed >> 32)),
        scale_(static_cast<float>(1 / (1 - rate))),
        row_ids_(row_ids),
        width_(width) {}

  uint32_t row_start(int64_t row) const { return offset_ + (row_ids_ ? row_ids_[row] : row) * width_; }

  // 0 or 1 / (1 - rate) for a vector of columns. Multiply by it: selecting would hide a NaN.
  INLINE Floats at(uint32_t row_start, int64_t column) const {
    if (threshold_ == 0) return broadcast(1.f);
    Bits hash;
    for (int lane = 0; lane < kWidth; ++lane) hash[lane] = lane;
    hash = (hash + (row_start + static_cast<uint32_t>(column))) * 0x9e3779b1u;
    hash = (hash ^ (hash >> 16) ^ key_) * 0x85ebca6bu;
    hash = (hash ^ (hash >> 13)) * 0xc2b2ae35u;
    return (Ints)(hash >> 1) >= static_cast<int32_t>(threshold_) ? broadcast(scale_) : Floats{};
  }
};

}  // namespace icefall
