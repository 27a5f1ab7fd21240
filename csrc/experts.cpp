// Tokens are grouped by expert, and the groups are taken in waves whose activations stay in cache.
// A small batch is one wave. Each half of a wave is one parallel job over (group, panel).
#include "experts.h"

#include <cmath>

namespace tandem {
namespace {

constexpr int kWaveRowsPerThread = 2 * kMaxMatmulRows;

const Matrix& first_of(const std::vector<Matrix>& matrices) {
  in_range("the expert count", matrices.size(), 1, kMaxExperts);
  return matrices[0];
}

}  // namespace

void Routing::check(int experts) const {
  in_range("the expert count", experts, 1, kMaxExperts);
  in_range("the number of experts for a token", top_k, 1, experts);
  for (const auto* each : {&choice_bias, &expert_scales})
    if (!each->empty()) require_equal("a routing vector's length", each->size(), experts);
}

void Routing::choose(const Kernels& kernels, float* logits, int experts) const {
  const float largest = kernels.largest(logits, experts);
  const float mass = sigmoid ? 1 : kernels.mass_above(logits, experts, largest, 1, -INFINITY);
  auto score = [&](int id) {
    return sigmoid ? 1 / (1 + std::exp(-logits[id])) : std::exp(logits[id] - largest) / mass;
  };
  float biased[kMaxExperts];
  for (size_t id = 0; id < choice_bias.size(); id++) biased[id] = score(id) + choice_bias[id];
  const float* const merits = choice_bias.empty() ? logits : biased;

  // An insertion sort, which gives `top_k` distinct ids even if logits are NaN.
  int ids[kMaxExperts + 1];
  for (int id = 0; id < experts; id++) {
    int place = std::min(id, top_k);
    for (; place > 0 && merits[id] > merits[ids[place - 1]]; place--) ids[place] = ids[place - 1];
    ids[place] = id;
  }
  float weights[kMaxExperts], total = sigmoid ? 1e-6f : 0;
  for (int i = 0; i < top_k; i++) total += weights[i] = score(ids[i]);
  std::fill_n(logits, experts, 0.f);
  for (int i = 0; i < top_k; i++) {
    logits[ids[i]] = renormalise ? weights[i] / total : weights[i];
    if (!expert_scales.empty()) logits[ids[i]] *= expert_scales[ids[i]];
  }
}

// Tokens that one call of a kernel takes through one expert.
struct Experts::Group {
  int expert, rows;
  const int* tokens;
  Inputs inputs, hidden;
  float* results;
};

Experts::Experts(const Device& device, std::vector<Matrix> gate, std::vector<Matrix> up,
                 std::vector<Matrix> down, Activation activation)
    : device_(device),
      gate_(std::move(gate)),
      up_(std::move(up)),
      down_(std::move(down)),
      activation_(activation),
      input_forms_(first_of(up_).inputs),
      hidden_forms_(first_of(up_).outputs) {
  require_equal("the number of gate matrices", gate_.size(), count());
  require_equal("the number of down matrices", down_.size(), count());
  result_stride_ = Buffer::stride_for(outputs());
  for (int e = 0; e < count(); e++) {
    for (const Matrix* matrix : {&gate_[e], &up_[e]}) {
      require_equal("an expert's hidden width", matrix->outputs, hidden_forms_.width);
      input_forms_.serve(device.kernels, *matrix);
    }
    require(gate_[e].order == up_[e].order && down_[e].order.empty(),
            "only an expert's gate and up may take their inputs in an order, and the same one");
    require_equal("an expert's output width", down_[e].outputs, outputs());
    hidden_forms_.serve(device.kernels, down_[e]);
  }
  require(!input_forms_.ints && !hidden_forms_.ints, "experts cannot be I16");
  in_range(
      "the experts' task count",
      int64_t(kWaveRowsPerThread) * device.threads * std::max(up_[0].panels(), down_[0].panels()),
      1, INT32_MAX);
}

int Experts::add(const Buffer& x, const Buffer& routes, int rows, float scale, const Buffer& out,
                 Scratch& scratch) const {
  std::vector<std::vector<int>> tokens(count());
  for (int token = 0; token < rows; token++) {
    const float* route = routes.row(token);
    for (int e = 0; e < count(); e++)
      if (route[e] != 0) tokens[e].push_back(token);
  }

  const int depth = input_forms_.depth, blocks = input_forms_.blocks * depth / kBlock;
  const size_t result_bytes = sizeof(float) * result_stride_;
  std::vector<std::vector<Group>> waves(1);
  size_t bytes = 0, most_bytes = 0;
  for (int e = 0, wave_rows = 0; e < count(); e++) {
    for (int done = 0, size, all = tokens[e].size(); done < all; done += size) {
      size = std::min(chunk_rows(all), all - done);
      if ((wave_rows += size) > kWaveRowsPerThread * device_.threads)
        waves.emplace_back(), wave_rows = size, bytes = 0;
      waves.back().push_back({e, size, &tokens[e][done]});
      bytes += input_forms_.bytes(size) + hidden_forms_.bytes(size) + size * result_bytes;
      most_bytes = std::max(most_bytes, bytes);
    }
  }
  uint8_t* const memory = scratch.take(most_bytes + sizeof(InputBlock) * rows * blocks);

  // Each token is quantized once, and copied to its groups. The other forms are mere copies.
  auto quantized = [&](int token) {
    return (InputBlock*)(memory + most_bytes) + size_t(token) * blocks;
  };
  if (blocks)
    device_.for_rows(rows, [&](int row) {
      const Inputs one{.rows = 1, .blocks = quantized(row), .headroom = input_forms_.headroom};
      device_.kernels.convert(x.row(row), 0, depth, one, 0);
    });

  for (std::vector<Group>& wave : waves) {
    uint8_t* next = memory;
    for (Group& g : wave) {
      g.inputs = input_forms_.at(next, g.rows), next += input_forms_.bytes(g.rows);
      g.hidden = hidden_forms_.at(next, g.rows), next += hidden_forms_.bytes(g.rows);
      g.results = (float*)next, next += g.rows * result_bytes;
    }
    device_.for_each(wave.size(), [&](int index) {
      const Group& g = wave[index];
      const Inputs floats{g.rows, g.inputs.slices, nullptr, g.inputs.bfloats};
      const Matrix& up = up_[g.expert];
      std::vector<float> ordered(up.order.empty() ? 0 : depth);
      for (int row = 0; row < g.rows; row++) {
        if (!ordered.empty()) {
          for (int i = 0; i < up.inputs; i++) ordered[i] = x.row(g.tokens[row])[up.order[i]];
          device_.kernels.convert(ordered.data(), 0, depth, g.inputs, row);
          continue;
        }
        device_.kernels.convert(x.row(g.tokens[row]), 0, depth, floats, row);
        const InputBlock* from = quantized(g.tokens[row]);
        for (int i = 0; i < blocks; i++) g.inputs.blocks[size_t(i) * g.rows + row] = from[i];
      }
    });
    multiply(wave);
    device_.for_rows(rows, [&](int token) {
      float* __restrict sums = out.row(token);
      for (const Group& g : wave) {
        const int* found = std::lower_bound(g.tokens, g.tokens + g.rows, token);
        if (found == g.tokens + g.rows || *found != token) continue;
        const float* result = g.results + (found - g.tokens) * result_stride_;
        const float weight = scale * routes.row(token)[g.expert];
        for (int i = 0, width = out.width; i < width; i++) sums[i] += weight * result[i];
      }
    });
  }
  return std::count_if(tokens.begin(), tokens.end(), [](auto& own) { return !own.empty(); });
}

void Experts::multiply(const std::vector<Group>& wave) const {
  const Kernels& kernels = device_.kernels;
  auto for_panels = [&](int panels, auto body) {
    device_.for_each(wave.size() * panels,
                     [&](int task) { body(wave[task / panels], task % panels); });
  };
  for_panels(up_[0].panels(), [&](const Group& g, int index) {
    // A panel of outputs is one block of the next inputs, so it is converted while it is at hand.
    static_assert(kPanel == kBlock);
    alignas(64) float hidden[kMaxMatmulRows * kPanel];
    const Panel gate = gate_[g.expert].panel(index);
    kernels.matmul(up_[g.expert].panel(index), &gate, g.inputs,
                   {.start = hidden, .stride = kPanel, .activation = activation_});
    for (int row = 0; row < g.rows; row++)
      kernels.convert(hidden + row * kPanel, index * kPanel, kPanel, g.hidden, row);
  });
  for_panels(down_[0].panels(), [&](const Group& g, int index) {
    kernels.matmul(down_[g.expert].panel(index), nullptr, g.hidden,
                   {g.results + index * kPanel, result_stride_});
  });
}

}  // namespace tandem
