// Any processor: the compiler's generic vectors, no intrinsics. Says what every header here offers.
#pragma once

#include "../half.h"

namespace {

constexpr int kLanes = 4;
// The rows of a tile that is two vectors wide, such that its sums stay in registers.
constexpr int kTileRows = 4;
// The rows and vectors of a tile of quantized weights, and the most rows for which a single tile
// unpacks the weights straight into its products.
constexpr int kDotRows = 2, kDotWidth = 1, kFewRows = 1;
// Whether `dot` wants 8-bit weights as q + 128. Narrower weights are never negative.
constexpr bool kUnsignedDot = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

TANDEM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
TANDEM_INLINE float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

TANDEM_INLINE float max_lanes(Floats x) {
  float a = x[0] > x[2] ? x[0] : x[2], b = x[1] > x[3] ? x[1] : x[3];
  return a > b ? a : b;
}

TANDEM_INLINE Floats load_halves(const uint16_t* p) {
  Ints half{p[0], p[1], p[2], p[3]}, magnitude = (half & 0x7FFF) << 13;
  Ints finite = Ints(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (half >> 15 << 31));
}

TANDEM_INLINE void store_halves(uint16_t* p, Floats x) {
  for (int i = 0; i < kLanes; i++) p[i] = tandem::to_half(x[i]);
}

TANDEM_INLINE Ints load_bytes(const int8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }

TANDEM_INLINE void store_bytes(int8_t* p, Ints x) {
  for (int i = 0; i < kLanes; i++) p[i] = int8_t(x[i]);
}

// Replaces each byte by that entry of a table of 16.
TANDEM_INLINE Ints look_up(const int8_t* table, Ints indices) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  Bytes bytes = Bytes(indices);
  for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
  return Ints(bytes);
}

// Adds to each lane its four weight bytes times the four of `x` that are quad number `quad`. The
// running sum may be narrow: after at most `dot_run` quads, `widen` must turn it into integers.
template <int Bits>
TANDEM_INLINE Ints dot(Ints sum, Ints weights, const int8_t* x, int quad) {
  Floats exact = Floats(sum);  // It stays below 2^24.
  for (int i = 0; i < 4; i++)
    exact +=
        __builtin_convertvector(weights << (24 - 8 * i) >> 24, Floats) * float(x[4 * quad + i]);
  return Ints(exact);
}

// Adds to each lane the products of its two 16-bit halves.
TANDEM_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

// Activations are scaled so that no lane of this exceeds 127.
TANDEM_INLINE Floats dot_extent(Floats magnitudes) { return magnitudes; }
constexpr int dot_run(int) { return 8; }
TANDEM_INLINE Ints widen(Ints sum) { return __builtin_convertvector(Floats(sum), Ints); }

}  // namespace
