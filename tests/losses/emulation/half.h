// A 16-bit IEEE number that only converts to and from float, rounding to the nearest and to even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace emulation {

template <int kExponentBits, int kFractionBits>
class Half {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kOne = 1 << kFractionBits;
  static constexpr int kSign = 0x8000, kInfinity = (2 * kBias + 1) * kOne;
  uint16_t bits_;

  static int magnitude_bits(float x) {
    if (!std::isfinite(x)) return kInfinity + std::isnan(x);
    const int exponent = std::max(x == 0 ? -kBias : std::ilogb(x), 1 - kBias);
    // The significand's leading one adds 1 to the exponent's field, and so does a carry from rounding.
    const int significand = int(std::nearbyint(std::ldexp(x, kFractionBits - exponent)));
    return std::min((exponent + kBias - 1) * kOne + significand, kInfinity);
  }

 public:
  Half() = default;
  explicit Half(float x) : bits_((std::signbit(x) ? kSign : 0) | magnitude_bits(std::fabs(x))) {}

  explicit operator float() const {
    const int magnitude = bits_ & ~kSign, field = std::max(magnitude / kOne, 1);
    const float finite = std::ldexp(float(magnitude - (field - 1) * kOne), field - kBias - kFractionBits);
    const float value = magnitude > kInfinity ? NAN : magnitude == kInfinity ? INFINITY : finite;
    return bits_ & kSign ? -value : value;
  }
};

}  // namespace emulation
