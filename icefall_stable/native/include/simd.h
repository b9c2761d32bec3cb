// Vectors as wide as the build allows, from the GCC and Clang vector extension: arithmetic, comparisons, `v[lane]` and
// `mask ? a : b` work on them directly. The float functions are good to a few ulp, and all of them keep NaN.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

#define INLINE inline __attribute__((always_inline))

namespace icefall {

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double Doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES)));

template <class T>
using Vec = std::conditional_t<std::is_same_v<T, float>, Floats, Doubles>;
template <class T>
constexpr int64_t kLanes = VECTOR_BYTES / sizeof(T);
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

constexpr int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

template <class T>
INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};
}

// Loads `count` values from any address; the other lanes hold `fill`.
template <class T>
INLINE Vec<T> load(const T* from, int64_t count = kLanes<T>, T fill = 0) {
  Vec<T> v = broadcast(fill);
  if (count == kLanes<T>) {
    std::memcpy(&v, from, sizeof v);
  } else {
    for (int lane = 0; lane < kLanes<T>; ++lane)
      if (lane < count) v[lane] = from[lane];
  }
  return v;
}

template <class T>
INLINE void store(T* to, Vec<T> v, int64_t count = kLanes<T>) {
  if (count == kLanes<T>) {
    std::memcpy(to, &v, sizeof v);
  } else {
    for (int lane = 0; lane < kLanes<T>; ++lane)
      if (lane < count) to[lane] = v[lane];
  }
}

// Runs body(i, count) over [0, size), a vector at a time. Pass `count`, short only at the end, to load and store.
template <class T, class Body>
INLINE __attribute__((flatten)) void for_vectors(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) body(i, kLanes<T>);
  if (i < size) body(i, size - i);
}

// Both return `b` where either is NaN.
template <class V>
INLINE V vmax(V a, V b) {
  return a > b ? a : b;
}
template <class V>
INLINE V vmin(V a, V b) {
  return a < b ? a : b;
}

template <class V>
INLINE auto sum_lanes(V v) {
  auto total = v[0];
  for (unsigned lane = 1; lane < sizeof v / sizeof v[0]; ++lane) total += v[lane];
  return total;
}

template <class V>
INLINE auto max_lanes(V v) {
  auto best = v[0];
  for (unsigned lane = 1; lane < sizeof v / sizeof v[0]; ++lane) best = v[lane] > best ? v[lane] : best;
  return best;
}

INLINE Floats vabs(Floats x) { return (Floats)((Bits)x & 0x7fffffffu); }

// Splits exp(x) into power * (1 + rest), for |x| < 88: x = n log 2 + r, power = 2^n and rest = exp(r) - 1.
INLINE Floats exp_parts(Floats x, Floats& power) {
  constexpr float kRounder = 12582912.f + 127.f;  // adding 1.5 * 2^23 leaves n, here with its bias, in the low bits
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  power = (Floats)((Bits)shifted << 23);
  const Floats square = r * r;
  const Floats high = (1 / 24.f + r * (1 / 120.f)) + square * (1 / 720.f + r * (1 / 5040.f));
  return r + square * ((0.5f + r * (1 / 6.f)) + square * high);
}

// Exactly 0 below -87.7, and infinite above 88.4.
INLINE Floats vexp(Floats x) {
  Floats power;
  const Floats rest = exp_parts(vmin(broadcast(88.5f), vmax(broadcast(-88.f), x)), power);
  return power * (1.f + rest);
}

// log((1 + z) / (1 - z)) for |z| <= 1/3.
INLINE Floats twice_atanh(Floats z) {
  const Floats w = z * z, w2 = w * w;
  const Floats series = (2 / 3.f + w * (2 / 5.f)) + w2 * ((2 / 7.f + w * (2 / 9.f)) + w2 * (2 / 11.f + w * (2 / 13.f)));
  return 2.f * z + z * w * series;
}

// log(1 + x) for x in [0, 1] only.
INLINE Floats vlog1p_unit(Floats x) { return twice_atanh(x / (2.f + x)); }

// Denormal numbers count as 0.
INLINE Floats vlog(Floats x) {
  const Ints exponent = (Ints)((Bits)x - 0x3f3504f3u) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  const Floats mantissa = (Floats)((Bits)x - ((Bits)exponent << 23));
  Floats y =
      __builtin_convertvector(exponent, Floats) * 0.693147181f + twice_atanh((mantissa - 1.f) / (mantissa + 1.f));
  y = x < kInfinity<float> ? y : x;
  y = x < std::numeric_limits<float>::min() ? broadcast(-kInfinity<float>) : y;
  return x < 0.f ? broadcast(std::numeric_limits<float>::quiet_NaN()) : y;
}

// tanh |x| = m / (m + 2) with m = exp(2 |x|) - 1, which keeps its relative accuracy near 0.
INLINE Floats vtanh(Floats x) {
  Floats power;
  const Floats rest = exp_parts(vmin(broadcast(20.f), 2.f * vabs(x)), power);
  const Floats m = power * rest + (power - 1.f);
  return (Floats)((Bits)(m / (m + 2.f)) | ((Bits)x & 0x80000000u));
}

// Double precision serves gradient checks and references, so it simply calls the C library.
#define LANE_BY_LANE(name, function)                                               \
  inline Doubles name(Doubles x) {                                                 \
    for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = function(x[lane]); \
    return x;                                                                      \
  }
LANE_BY_LANE(vabs, std::fabs)
LANE_BY_LANE(vexp, std::exp)
LANE_BY_LANE(vlog, std::log)
LANE_BY_LANE(vlog1p_unit, std::log1p)
LANE_BY_LANE(vtanh, std::tanh)
#undef LANE_BY_LANE

template <class V>
INLINE V vsigmoid(V x) {
  return 1 / (1 + vexp(-x));
}

}  // namespace icefall
