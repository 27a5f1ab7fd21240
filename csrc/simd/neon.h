// Arm NEON with the dot product extension. See plain.h for what each name means.
#pragma once

#include <arm_neon.h>

#include "../formats.h"

namespace {

constexpr int kLanes = 4;
constexpr int kDotRows = 4, kDotWidth = 1, kFewRows = 1;
constexpr int kTileRows = 10;
constexpr bool kUnsignedDot = false;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

TANDEM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TANDEM_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x); }
TANDEM_INLINE float max_lanes(Floats x) { return vmaxvq_f32(x); }

TANDEM_INLINE Floats load_halves(const uint16_t* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}

TANDEM_INLINE void store_halves(uint16_t* p, Floats x) {
  vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

TANDEM_INLINE Ints load_bytes(const int8_t* p) {
  uint32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word))));
}

TANDEM_INLINE void store_bytes(int8_t* p, Ints x) {
  int16x4_t words = vmovn_s32(x);
  int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  __builtin_memcpy(p, &bytes, kLanes);
}

TANDEM_INLINE Ints look_up(const int8_t* table, Ints indices) {
  return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(indices)));
}

template <int Bits>
TANDEM_INLINE Ints dot(Ints sum, Ints weights, const int8_t* x, int quad) {
  const int8x16_t w = vreinterpretq_s8_s32(weights), quads = vld1q_s8(x + quad / 4 * 16);
  // The lane must be a literal. Callers unroll their loops, which leaves one of these.
  if (quad % 4 == 0) return vdotq_laneq_s32(sum, w, quads, 0);
  if (quad % 4 == 1) return vdotq_laneq_s32(sum, w, quads, 1);
  if (quad % 4 == 2) return vdotq_laneq_s32(sum, w, quads, 2);
  return vdotq_laneq_s32(sum, w, quads, 3);
}

TANDEM_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

TANDEM_INLINE Floats dot_extent(Floats magnitudes) { return magnitudes; }
constexpr int dot_run(int) { return 8; }
TANDEM_INLINE Ints widen(Ints sum) { return sum; }

}  // namespace
