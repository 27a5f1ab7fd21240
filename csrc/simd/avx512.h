// AVX-512 (F, BW, DQ, VL), with VNNI if it is compiled in. See plain.h for what each name means.
#pragma once

#include <immintrin.h>

#include "../formats.h"

namespace {

constexpr int kLanes = 16;
constexpr int kDotRows = 4, kDotWidth = 1, kFewRows = 1;
constexpr int kTileRows = 8;
#ifdef __AVX512VNNI__
constexpr bool kUnsignedDot = true;
#else
constexpr bool kUnsignedDot = false;
#endif

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

TANDEM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TANDEM_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
TANDEM_INLINE float max_lanes(Floats x) { return _mm512_reduce_max_ps(x); }

TANDEM_INLINE Floats load_halves(const uint16_t* p) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p));
}

TANDEM_INLINE void store_halves(uint16_t* p, Floats x) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TANDEM_INLINE Ints load_bytes(const int8_t* p) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p)));
}

TANDEM_INLINE void store_bytes(int8_t* p, Ints x) {
  _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8(__m512i(x)));
}

TANDEM_INLINE Ints look_up(const int8_t* table, Ints indices) {
  const __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return Ints(_mm512_shuffle_epi8(all, __m512i(indices)));
}

TANDEM_INLINE __m512i repeat_quad(const int8_t* x) {
  int32_t quad;
  __builtin_memcpy(&quad, x, sizeof quad);
  return _mm512_set1_epi32(quad);
}

#ifdef __AVX512VNNI__
template <int Bits>
TANDEM_INLINE Ints dot(Ints sum, Ints weights, const int8_t* x, int quad) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), repeat_quad(x + 4 * quad)));
}

TANDEM_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

TANDEM_INLINE Floats dot_extent(Floats magnitudes) { return magnitudes; }
constexpr int dot_run(int) { return 8; }
TANDEM_INLINE Ints widen(Ints sum) { return sum; }
#else
template <int Bits>
TANDEM_INLINE Ints dot(Ints sum, Ints weights, const int8_t* x, int quad) {
  __m512i w = __m512i(weights), inputs = repeat_quad(x + 4 * quad);
  if constexpr (Bits == 8) {
    inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(w), __m512i{}, inputs);
    w = _mm512_abs_epi8(w);
  }
  return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(w, inputs)));
}

TANDEM_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

// As in avx2.h.
TANDEM_INLINE Floats dot_extent(Floats magnitudes) {
  const Floats pairs = magnitudes + _mm512_permute_ps(magnitudes, 0xB1);
  const Floats fours = pairs + _mm512_shuffle_f32x4(pairs, pairs, 0xB1);
  return _mm512_max_ps(magnitudes, fours * (127.f / 253));
}

constexpr int dot_run(int bits) { return bits == 8 ? 2 : bits == 6 ? 4 : 8; }

TANDEM_INLINE Ints widen(Ints sum) {
  return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
}
#endif

}  // namespace
