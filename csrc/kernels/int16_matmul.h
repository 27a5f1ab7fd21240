// sums[rows][32] += x[rows][depth] * panel, in 16-bit integers, of which x86 multiplies twice as
// many at a time as it does floats.
//
// In both factors, each slice of the inputs has a scale of its own that makes its norm `kIntNorm`.
// No sum can then overflow, and the rounding is about that of float16.
#pragma once

#include "fetching.h"
#include "tiles.h"

namespace {

void to_ints(const float* x, int count, IntSlice* slices, size_t stride) {
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  for (int first = 0; first < count; first += kMaxSlice, slices += stride) {
    const int size = min(kMaxSlice, count - first);
    const float norm = __builtin_sqrtf(sum_squares(x + first, size));
    const Floats inverse = repeat(norm > 1e-15f ? kIntNorm / norm : 0);
    slices->scale = norm / kIntNorm;  // What is not finite stays so.
    for (int i = 0; i < size; i += kLanes) {
      const Ints rounded = Ints(multiply_add(load(x + first + i), inverse, repeat(kRounder)));
      const Shorts values = __builtin_convertvector(rounded, Shorts);
      __builtin_memcpy(slices->values + i, &values, sizeof values);
    }
  }
}

template <int Rows>
TANDEM_INLINE void add_int_tile(const Ints* weights, int pairs, const float* scales,
                                const IntSlice* x, float* sums) {
  Ints tile[Rows][2] = {};
  for (size_t pair = 0; pair < size_t(pairs); pair++, weights += kPanelVectors) {
    const Ints both[] = {load<Ints>(weights), load<Ints>(weights + 1)};
    UNROLLED
    for (int r = 0; r < Rows; r++) {
      const Ints input = Ints{} + load<int32_t>(x[r].values + 2 * pair);
      UNROLLED
      for (int v = 0; v < 2; v++) tile[r][v] = dot_pairs(tile[r][v], both[v], input);
    }
  }
  UNROLLED
  for (int i = 0; i < 2 * Rows; i++) {
    float* const sum = sums + i / 2 * kPanel + i % 2 * kLanes;
    const Floats scale = load(scales + i % 2 * kLanes) * x[i / 2].scale;
    store(sum, multiply_add(to_floats(tile[i / 2][i % 2]), scale, load(sum)));
  }
}

// A slice of the panel stays in the first-level cache while the rows go by, which fetch the next.
void int16_matmul(const Panel& panel, const Inputs& x, float* sums) {
  constexpr int kPairBytes = 4 * kPanel, kSliceBytes = kMaxSlice / 2 * kPairBytes;
  const int share = kSliceBytes / x.rows + 1;
  for (int first = 0; first < panel.depth; first += kMaxSlice) {
    const auto* weights = (const Ints*)(panel.start + panel.offset(first / 2, kPairBytes, 1));
    const auto* scales = (const float*)panel.words_of(first / kBlock);
    const IntSlice* inputs = x.ints + size_t(first / kMaxSlice) * x.rows;
    const int pairs = min(kMaxSlice, panel.depth - first) / 2;
    int fetched = 0;
    for_heights(x.rows, [&]<int Rows>(int row) INLINED {
      for (; fetched < (row + Rows) * share; fetched += kCacheLine)
        prefetch_weights<Type::I16>(2, weights, pairs * kPairBytes + fetched);
      ROLLED
      for (int v = 0; v < kPanelVectors; v += 2)
        add_int_tile<Rows>(weights + v, pairs, scales + v * kLanes, inputs + row,
                           sums + row * kPanel + v * kLanes);
    });
  }
}

}  // namespace
