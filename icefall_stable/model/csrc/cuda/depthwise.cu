// The depthwise convolution of (N, T, F, C) with weights (C, KT, KF), where x is 0 outside its frames and bins:
//
//   y[n, t, f, c] = bias[c] + sum_ij w[c, i, j] x[n, S t + i - before, S f + j - below, c]
//   dw[c, i, j]   = sum_ntf dy[n, t, f, c] x[n, S t + i - before, S f + j - below, c]
//
// A warp takes a tile of 64 channels and 8 frames of y, and each thread two of the channels. The taps come in parts of
// one j and 8 values of i, whose inputs the thread holds in registers.
#include "columns.h"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace icefall {
namespace depthwise {

constexpr int kChannels = 2 * kWarp, kFrames = 8, kTaps = 8, kWarps = kMaxThreads / kWarp, kMostParts = kWarps;
constexpr int kRow = kChannels + 2;  // in shared memory, so that a channel's taps lie in different banks

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T a, b;
};

struct Tile {
  int64_t n;
  int frame, bin;
};

struct Shape {
  int64_t count, frames, bins, channels, out_frames, out_bins, time_taps, bin_taps, before, below, stride;

  ANYWHERE int taps() const { return int(time_taps * bin_taps); }
  ANYWHERE int parts() const { return int(pieces(time_taps, kTaps) * bin_taps); }
  ANYWHERE unsigned groups() const { return unsigned(pieces(channels, kChannels)); }
  ANYWHERE int64_t tiles() const { return count * pieces(out_frames, kFrames) * out_bins; }

  bool is_supported() const {
    return channels % 2 == 0 && parts() <= kMostParts && (stride == 1 || stride == 2) && tiles() < 1u << 31 &&
           larger(frames, out_frames) < 1 << 30;
  }

  __device__ Tile tile(unsigned index) const {
    const unsigned line = index / unsigned(out_bins), per_utterance = unsigned(pieces(out_frames, kFrames));
    return {line / per_utterance, int(line % per_utterance * kFrames), int(index % unsigned(out_bins))};
  }

  __device__ int64_t in_y(Tile tile) const {
    return ((tile.n * out_frames + tile.frame) * out_bins + tile.bin) * channels;
  }
};

// values[i] = from[i step] for i in [first, stop), and 0 elsewhere.
template <class T, int kCount>
__device__ void load_along_time(Two<float> (&values)[kCount], const T* from, int64_t step, int first, int stop) {
  Two<T> stored[kCount];
  UNROLLED(i, kCount) {
    stored[i] = {};
    if (i >= first && i < stop) stored[i] = *reinterpret_cast<const Two<T>*>(from + i * step);
  }
  UNROLLED(i, kCount) values[i] = {float(stored[i].a), float(stored[i].b)};
}

// What the taps from (tap, j) on read for a tile. Returns false if their bin is outside x.
template <int kStride, class T, int kCount>
__device__ bool load_window(Two<float> (&window)[kCount], const T* x, const Shape& s, Tile tile, int tap, int j) {
  const int bin = tile.bin * kStride + j - int(s.below), frame = tile.frame * kStride + tap - int(s.before);
  if (bin < 0 || bin >= s.bins) return false;
  const int stop = smaller(int(s.frames) - frame, (kFrames - 1) * kStride + int(s.time_taps) - tap);
  load_along_time(window, x + ((tile.n * s.frames + frame) * s.bins + bin) * s.channels, s.bins * s.channels, -frame,
                  stop);
  return true;
}

template <class T>
struct Forward {
  Shape shape;
  int64_t flipped, has_float_weights;  // flipped taps give the input's gradient
  const void *weight, *bias;
  const T* x;
  T* y;

  __device__ float at(const void* values, int64_t index) const {
    return has_float_weights ? static_cast<const float*>(values)[index] : float(static_cast<const T*>(values)[index]);
  }
};

// A block keeps one group of channels, and takes every `slices`-th handful of tiles.
template <class Problem>
struct Sliced : Problem {
  unsigned slices;
};

template <class T, int kStride>
KERNEL forward_kernel(const Sliced<Forward<T>> p) {
  __shared__ Two<float> weights[kMostParts * kTaps][kRow / 2];
  const Shape& s = p.shape;
  const int taps = s.taps(), lane = threadIdx.x % kWarp, time_taps = int(s.time_taps), bin_taps = int(s.bin_taps);
  FOR_BLOCK(task, p.slices * s.groups()) {
    const int first = unsigned(task) % s.groups() * kChannels, held = smaller(kChannels, int(s.channels) - first);
    __syncthreads();
    for (int item = threadIdx.x; item < held * taps; item += blockDim.x) {
      Two<float>& pair = weights[p.flipped ? taps - 1 - item % taps : item % taps][item / taps / 2];
      (item / taps % 2 ? pair.b : pair.a) = p.at(p.weight, int64_t(first) * taps + item);
    }
    __syncthreads();
    if (2 * lane >= held) continue;
    const int channel = first + 2 * lane;
    const Two<float> bias = p.bias ? Two<float>{p.at(p.bias, channel), p.at(p.bias, channel + 1)} : Two<float>{};
    const unsigned tiles = unsigned(s.tiles()), start = unsigned(task) / s.groups() * kWarps + threadIdx.x / kWarp;
    for (unsigned index = start; index < tiles; index += p.slices * kWarps) {
      const Tile tile = s.tile(index);
      Two<float> sums[kFrames], window[(kFrames - 1) * kStride + kTaps];
      UNROLLED(t, kFrames) sums[t] = bias;
      for (int j = 0; j < bin_taps; ++j)
        for (int tap = 0; tap < time_taps; tap += kTaps) {
          if (!load_window<kStride>(window, p.x + channel, s, tile, tap, j)) continue;
          UNROLLED(i, kTaps) {
            if (tap + i >= time_taps) break;
            const Two<float> w = weights[(tap + i) * bin_taps + j][lane];
            UNROLLED(t, kFrames) {
              sums[t].a += w.a * window[t * kStride + i].a;
              sums[t].b += w.b * window[t * kStride + i].b;
            }
          }
        }
      T* y = p.y + s.in_y(tile) + channel;
      UNROLLED(t, kFrames) {
        if (tile.frame + t >= s.out_frames) break;
        *reinterpret_cast<Two<T>*>(y + t * s.out_bins * s.channels) = {T(sums[t].a), T(sums[t].b)};
      }
    }
  }
}

template <class T>
struct WeightGradient {
  Shape shape;
  const T *x, *grad;
  float* sums;  // the weight's (C, KT, KF), then the bias's (C,)
};

// A team has one warp for each part. Its warps read the same tiles, and so share them in the cache.
template <class T, int kStride>
KERNEL weight_gradient_kernel(const Sliced<WeightGradient<T>> p) {
  __shared__ float shared[kWarps][kTaps + 1][kRow];
  const Shape& s = p.shape;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, parts = s.parts(), teams = kWarps / parts;
  const int taps = s.taps(), bin_taps = int(s.bin_taps), j = warp % parts % bin_taps;
  const int tap = warp % parts / bin_taps * kTaps;
  FOR_BLOCK(task, p.slices * s.groups()) {
    const int first = unsigned(task) % s.groups() * kChannels, held = smaller(kChannels, int(s.channels) - first);
    const int channel = first + 2 * lane;
    const unsigned tiles = 2 * lane < held ? unsigned(s.tiles()) : 0;
    Two<float> sums[kTaps + 1] = {};  // the last is the bias's
    for (unsigned index = unsigned(task) / s.groups() * teams + warp / parts; index < tiles; index += p.slices * teams) {
      const Tile tile = s.tile(index);
      Two<float> grads[kFrames], window[(kFrames - 1) * kStride + kTaps];
      load_along_time(grads, p.grad + s.in_y(tile) + channel, s.out_bins * s.channels, 0,
                      int(s.out_frames) - tile.frame);
      const bool is_inside = load_window<kStride>(window, p.x + channel, s, tile, tap, j);
      UNROLLED(t, kFrames) sums[kTaps].a += grads[t].a, sums[kTaps].b += grads[t].b;
      UNROLLED(i, kTaps) {
        if (!is_inside || tap + i >= s.time_taps) break;
        UNROLLED(t, kFrames) {
          sums[i].a += grads[t].a * window[t * kStride + i].a;
          sums[i].b += grads[t].b * window[t * kStride + i].b;
        }
      }
    }
    __syncthreads();
    UNROLLED(i, kTaps + 1) shared[warp][i][2 * lane] = sums[i].a, shared[warp][i][2 * lane + 1] = sums[i].b;
    __syncthreads();
    const auto total = [&](int part, int i, int c) {
      float sum = 0;
      for (int team = 0; team < teams; ++team) sum += shared[team * parts + part][i][c];
      return sum;
    };
    for (int item = threadIdx.x; item < held * taps; item += blockDim.x) {
      const int i = item % taps / bin_taps, part = i / kTaps * bin_taps + item % bin_taps;
      atomicAdd(p.sums + int64_t(first) * taps + item, total(part, i % kTaps, item / taps));
    }
    FOR_THREAD(c, 0, held) atomicAdd(p.sums + s.channels * taps + first + c, total(0, kTaps, int(c)));
  }
}

// Each block has a fixed cost, in staging weights or in atomic additions, so there are few.
inline unsigned slices_for(const Shape& s, int tiles_per_block, int most_blocks) {
  return unsigned(smaller(pieces(s.tiles(), tiles_per_block), pieces(most_blocks, s.groups())));
}

template <class T>
int run(const Forward<T>& p) {
  if (!p.shape.is_supported()) return kWrongArguments;
  const Sliced<Forward<T>> sliced{p, slices_for(p.shape, kWarps, 2048)};
  return launch(p.shape.stride == 1 ? forward_kernel<T, 1> : forward_kernel<T, 2>, sliced.slices * p.shape.groups(),
                kMaxThreads, sliced);
}

template <class T>
int run(const WeightGradient<T>& p) {
  const Shape& s = p.shape;
  if (!s.is_supported()) return kWrongArguments;
  if (const int status = clear(p.sums, s.channels * (s.taps() + 1))) return status;
  const int teams = kWarps / s.parts();
  const Sliced<WeightGradient<T>> sliced{p, slices_for(s, 4 * teams, 1024)};
  return launch(s.stride == 1 ? weight_gradient_kernel<T, 1> : weight_gradient_kernel<T, 2>, sliced.slices * s.groups(),
                teams * s.parts() * kWarp, sliced);
}

}  // namespace depthwise
}  // namespace icefall

GPU_ENTRY_POINT(depthwise_forward, depthwise::Forward)
GPU_ENTRY_POINT(depthwise_weight_gradient, depthwise::WeightGradient)
