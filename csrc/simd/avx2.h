// AVX2 with FMA and F16C. See plain.h for what each name means.
#pragma once

#include <immintrin.h>

#include "../formats.h"

namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
// Weights that stay in registers leave room for four sums. Twelve measure a tenth faster on Zen 3.
constexpr int kDotRows = 6, kDotWidth = 2, kFewRows = 5;
constexpr bool kUnsignedDot = false;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

TANDEM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

TANDEM_INLINE float sum_lanes(Floats x) {
  __m128 y = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  y += _mm_movehl_ps(y, y);
  return y[0] + y[1];
}

TANDEM_INLINE float max_lanes(Floats x) {
  __m128 y = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  y = _mm_max_ps(y, _mm_movehl_ps(y, y));
  return _mm_max_ss(y, _mm_movehdup_ps(y))[0];
}

TANDEM_INLINE Floats load_halves(const uint16_t* p) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p));
}

TANDEM_INLINE void store_halves(uint16_t* p, Floats x) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TANDEM_INLINE Ints load_bytes(const int8_t* p) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}

TANDEM_INLINE void store_bytes(int8_t* p, Ints x) {
  __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  _mm_storeu_si64(p, _mm_packs_epi16(words, words));
}

TANDEM_INLINE Ints look_up(const int8_t* table, Ints indices) {
  const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return Ints(_mm256_shuffle_epi8(both, __m256i(indices)));
}

template <int Bits>
TANDEM_INLINE Ints dot(Ints sum, Ints weights, const int8_t* x, int quad) {
  __m256i w = __m256i(weights), inputs = __m256i(_mm256_broadcast_ss((const float*)x + quad));
  if constexpr (Bits == 8) inputs = _mm256_sign_epi8(inputs, w), w = _mm256_abs_epi8(w);
  sum = Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(w, inputs)));
  // Keeps the compiler from regrouping the sums into a tree, for which there are no registers.
  asm("" : "+x"(sum));
  return sum;
}

TANDEM_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  sum += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sum));
  return sum;
}

// Over two quads, a 16-bit sum meets four activations. Holding their magnitudes to 255 in all,
// rounding included, costs a fifth of a bit on average and halves the number of times sums are
// widened.
TANDEM_INLINE Floats dot_extent(Floats magnitudes) {
  const Floats pairs = magnitudes + _mm256_permute_ps(magnitudes, 0xB1);
  const Floats fours = pairs + _mm256_permute_ps(pairs, 0x4E);
  return _mm256_max_ps(magnitudes, fours * (127.f / 253));
}

// The rest of the extent for unsigned levels of up to 241, whose products must not saturate in
// pairs. It costs a tenth of a bit, and spares moving the weights' signs to the activations.
TANDEM_INLINE Floats headroom_extent(Floats x) {
  return Floats(Ints(x + _mm256_permute_ps(x, 0xB1)) & 0x7FFFFFFF) * (127.f / 133.9f);
}

// Puts a block's values in the order of a paired layout.
TANDEM_INLINE void pair_halves(int8_t* values) {
  __m128i* const halves = (__m128i*)values;
  const __m128i first = _mm_loadu_si128(halves), second = _mm_loadu_si128(halves + 1);
  _mm_storeu_si128(halves, _mm_unpacklo_epi16(first, second));
  _mm_storeu_si128(halves + 1, _mm_unpackhi_epi16(first, second));
}

constexpr int dot_run(int bits) { return bits == 8 ? 2 : bits == 6 ? 4 : 8; }

// Each half of a lane is multiplied by that half of `scales`.
TANDEM_INLINE Ints widen(Ints sum, Ints scales = Ints{} + 0x10001) {
  return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(scales)));
}

}  // namespace
