// Compiled once for each instruction set, which TANDEM_SET and TANDEM_SIMD_HEADER name.
// Nothing here uses the standard library, for the reason given at TANDEM_INLINE.
#include "attention.h"
#include "fetching.h"
#include "low_rank.h"
#include "matmul.h"
#include "recurrent.h"

namespace {

using namespace TANDEM_SET;

void matmul(const Panel& panel, const Panel* gate, const Inputs& x, const Outputs& outputs) {
  alignas(64) float sums[kMaxMatmulRows * kPanel], gates[kMaxMatmulRows * kPanel];
  const Activation& activation = outputs.activation;
  const int count = x.rows * kPanel;
  auto sum = [&](const Panel& weights, const float* delta, float* to) {
    for (int row = 0; delta && row < x.rows; row++)
      prefetch(delta + row * outputs.stride), prefetch(delta + row * outputs.stride, kCacheLine);
    multiply(weights, x, to);
    for (int row = 0; delta && row < x.rows; row++, to += kPanel, delta += outputs.stride)
      for (int i = 0; i < kPanel; i += kLanes) store(to + i, load(to + i) + load(delta + i));
  };
  if (gate) sum(*gate, outputs.gate_delta, gates), activate(activation, gates, count, gates);
  sum(panel, outputs.delta, sums);
  if (gate && activation.function == Function::ClampedSilu) {
    const Floats limit = repeat(activation.limit);
    for (int i = 0; i < count; i += kLanes)
      store(sums + i, min(limit, max(-limit, load(sums + i))) + 1.f);
  }
  float scale = outputs.scale;
  if (!gate && activation.function != Function::Identity) {
    for (int i = 0; i < count; i++) sums[i] *= scale;
    activate(activation, sums, count, sums), scale = 1;
  }
  const bool add = outputs.add;
  for (int row = 0; row < x.rows; row++) {
    float* const out = outputs.start + row * outputs.stride;
    for (int i = 0; i < kPanel; i += kLanes) {
      Floats y = load(sums + row * kPanel + i);
      if (gate) y *= load(gates + row * kPanel + i);
      store(out + i, add ? load(out + i) + y * scale : y * scale);
    }
  }
}

float largest(const float* x, int count) {
  Floats best = repeat(-kInfinity);
  for_vectors(x, count, -kInfinity, [&](Floats v, int) { best = max(v, best); });
  return max_lanes(best);
}

float mass_above(const float* x, int count, float shift, float scale, float bound) {
  // Summed in pieces: a float that already holds the likeliest token would drop the long tail.
  constexpr int kPiece = 512;
  double total = 0;
  for (int first = 0; first < count; first += kPiece) {
    Floats sum{};
    for_vectors(x + first, min(kPiece, count - first), -kInfinity, [&](Floats v, int) {
      sum += v > bound ? exponential((v - shift) * scale) : Floats{};
    });
    total += sum_lanes(sum);
  }
  return total;
}

void bound_noisy(const float* x, int count, float shift, float temperature, float floor,
                 uint32_t inner, uint32_t outer, float* out) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
  Words ids{};
  for (int lane = 0; lane < kLanes; lane++) ids[lane] = lane + inner;
  for_vectors(x, count, 0, [&](Floats v, int first) {
    if (max_lanes(v) < floor) return store(out + first, repeat(-kInfinity));
    // The noise is below -log(1 - uniform), and a float's exponent bounds its logarithm.
    const Floats rest = to_floats(Ints(~mix(mix(ids + uint32_t(first)) ^ outer) >> 9)) + 0.5f;
    store(out + first, (v - shift) / temperature + 0.7f * to_floats(150 - (Ints(rest) >> 23)));
  });
}

}  // namespace

namespace tandem {

extern const Kernels TANDEM_KERNELS = {
    .layout = kLayout,
#ifdef TANDEM_BFLOATS
    .bf16_inputs = true,
#endif
    .matmul = matmul,
    .multiply_strips = multiply_strips,
    .read_output = read_output,
    .convert = convert,
    .rms_norm = rms_norm,
    .activate = activate,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .rotate = rotate,
    .store_kv = store_kv,
    .attend = attend,
    .merge = merge,
    .largest = largest,
    .mass_above = mass_above,
    .bound_noisy = bound_noisy,
};

}  // namespace tandem
