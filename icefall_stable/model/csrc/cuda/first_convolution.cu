// A 3 × 3 convolution from one channel to eight, which are one pack. cuDNN takes ten times as long over one channel.
#include "columns.h"

namespace icefall {

constexpr int kFirstTaps = 9;

// (N, frames + 2, bins + 2), for an output of (N, frames, bins) rows.
struct FirstImage {
  const float* values;
  int64_t frames, bins;

  // The first of the values under an output row. Rows have 32 bits, whose division is far cheaper.
  __device__ const float* corner(int64_t row) const {
    const uint32_t line = uint32_t(row) / uint32_t(bins), utterance = line / uint32_t(frames);
    return values + (line + 2 * int64_t(utterance)) * (bins + 2) + (uint32_t(row) - line * uint32_t(bins));
  }
  __device__ int64_t offset(int tap) const { return tap / 3 * (bins + 2) + tap % 3; }
};

template <class T>
struct FirstConvolution {
  static constexpr int kSums = 0;
  int64_t rows, width;
  FirstImage image;
  const float* taps;  // (9, 8)
  T* y;

  __device__ void visit(int64_t row, int64_t, Pack*) const {
    const float* const corner = image.corner(row);
    Pack sum = {};
    _Pragma("unroll") for (int tap = 0; tap < kFirstTaps; ++tap) {
      const Pack weights = load_pack(taps + tap * kPack);
      FOR_PACK(i) sum[i] += weights[i] * corner[image.offset(tap)];
    }
    store_pack(y + row * kPack, sum);
  }
};

// The width is 72, and the sums are the gradient of the taps.
template <class T>
struct FirstConvolutionGrad {
  static constexpr int kSums = 1;
  int64_t rows, width;
  FirstImage image;
  const T* y_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const float value = image.corner(row)[image.offset(int(column) / kPack)];
    const Pack grad = load_pack(y_grad + row * kPack);
    FOR_PACK(i) sum[0][i] += grad[i] * value;
  }
};

}  // namespace icefall

COLUMNS_ENTRY_POINT(first_convolution, FirstConvolution)
COLUMNS_ENTRY_POINT(first_convolution_grad, FirstConvolutionGrad)
