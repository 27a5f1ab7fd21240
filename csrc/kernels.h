// The kernels of one instruction set. Each runs on one thread and trusts its arguments.
#pragma once

#include "formats.h"

namespace tandem {

constexpr int kMaxHeadDim = 512;
constexpr int kMaxQueries = 48;
// Attention cuts the context at multiples of this, whatever the batch, and merges in order.
constexpr int kSpan = 128;
constexpr int kMaxTaps = 16;
constexpr int kMaxDeltaDim = 256;
constexpr int kMaxDrafts = 48;

enum class Function {
  Identity,
  Sigmoid,
  Tanh,  // limit * tanh(x / limit)
  Silu,
  Gelu,
  GeluTanh,
  // x * sigmoid(alpha * x), with x <= limit. As a gate it multiplies u + 1, with |u| <= limit.
  ClampedSilu
};

struct Activation {
  Function function = Function::Identity;
  float limit = 1, alpha = 1;
};

// Where rows of 32 results go. With `add` they are added to what is there.
struct Outputs {
  float* start;
  size_t stride;
  float scale = 1;
  bool add = false;
  Activation activation;
  // Rows with that stride, which are added to the panel's and the gate's sums first. Or null.
  const float *delta = nullptr, *gate_delta = nullptr;
};

// An adapter's factor in float16: `count` strips, `stride` apart, of [depth][kStrip].
constexpr int kStrip = 16;
struct Strips {
  const uint16_t* start;
  size_t stride;
  int count, depth;
};

// Some columns of consecutive tokens.
struct Strided {
  float* start;
  size_t stride;

  TANDEM_INLINE float* operator[](size_t token) const { return start + token * stride; }
};

// One value head of the delta rule, over consecutive tokens of a request.
struct DeltaHead {
  int key_dim, value_dim;
  int tokens, drafts;  // The state is stored as it was before the last `drafts`.
  Strided queries, keys, values, gates, a, b, out;
  float decay, a_bias, epsilon;
  const float* norm;
  const float* source;  // [value_dim][key_dim], or null for zeros
  float* target;
};

// One span of the context, for consecutive tokens of a request and query heads that share keys.
struct Span {
  int head_dim, heads, tokens;
  int position;  // of the first token
  int window;
  int start;                                // a multiple of kSpan
  const float* queries;                     // [tokens * heads][head_dim], already scaled
  float softcap;                            // or 0
  bool is_first;                            // No earlier call has fetched its pages.
  const uint16_t* pages[kSpan / kPage];     // Any page where no token looks.
  const uint16_t* upcoming[kSpan / kPage];  // the next span's
  int horizon;                              // Every token also sees the positions before this.
};

// Attention over part of a context: weighted values, then the largest score and the weights' sum.
TANDEM_INLINE constexpr int partial_floats(int head_dim) { return round_up(head_dim, kPanel) + 16; }

// The hash from which sampling noise is made, of one word or of a vector of them.
template <class Words>
TANDEM_INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

struct Kernels {
  Layout layout;
  bool bf16_inputs;  // BF16 weights read `bfloats`

  // out[rows][32] = activation(panel(x) * scale), or activation(gate(x)) * panel(x) * scale.
  void (*matmul)(const Panel& panel, const Panel* gate, const Inputs& x, const Outputs& out);
  // out[row][count * kStrip] = x[row][depth] times the strips.
  void (*multiply_strips)(const Strips& strips, const float* const* x, float* const* out, int rows);
  void (*read_output)(const Panel& panel, int output, float* weights);
  // Fills in `count` inputs from `first`, both whole blocks, in a row of each form that is not
  // null. `ints` take only whole rows.
  void (*convert)(const float* x, int first, int count, const Inputs& inputs, int row);
  void (*rms_norm)(const float* x, const float* weight, int count, float epsilon, float* out);
  void (*activate)(const Activation& activation, const float* x, int count, float* out);

  // Over whole vectors: `weights` has a row for each tap, and then the bias.
  void (*convolve)(const float* const* rows, const float* weights, size_t stride, int taps,
                   int count, float* out);
  void (*delta_rule)(const DeltaHead& head);

  // `turns` holds a cosine for each of the first `pairs`, then a sine.
  void (*rotate)(const float* x, const float* turns, int pairs, int head_dim, float scale,
                 float* out);
  void (*store_kv)(const float* key, const float* value, int head_dim, uint16_t* page, int slot);
  void (*attend)(const Span& span, float* partials);
  void (*merge)(float* totals, const float* partials, int queries, int head_dim);

  float (*largest)(const float* x, int count);
  // The sum of exp((x - shift) * scale) over every x > bound.
  float (*mass_above)(const float* x, int count, float shift, float scale, float bound);
  // At least (x - shift) / temperature + noise, for every x >= floor. `out` has whole vectors.
  void (*bound_noisy)(const float* x, int count, float shift, float temperature, float floor,
                      uint32_t inner, uint32_t outer, float* out);
};

}  // namespace tandem
