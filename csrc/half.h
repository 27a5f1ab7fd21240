// Scalar conversions for 16-bit floats. All round to the nearest, and ties to even.
#pragma once

#include "formats.h"

namespace tandem {

TANDEM_INLINE uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
TANDEM_INLINE float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

TANDEM_INLINE float from_half(uint16_t half) {
  uint32_t magnitude = uint32_t(half & 0x7FFF) << 13;
  uint32_t finite = bits_of(float_of(magnitude) * 0x1p112f);
  uint32_t widened = magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite;
  return float_of(widened | uint32_t(half >> 15) << 31);
}

TANDEM_INLINE uint16_t to_half(float x) {
  uint32_t sign = bits_of(x) >> 31 << 15, magnitude = bits_of(x) & 0x7FFFFFFF;
  if (magnitude >= bits_of(65520.f)) return sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00);
  // Floats next to 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  if (magnitude < bits_of(0x1p-14f))
    return sign | (bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f));
  return sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace tandem
