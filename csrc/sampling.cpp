#include "sampling.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>

namespace tandem {
namespace {

void check(Rows& rows, const LogitPositions& wanted, int known_after) {
  in_range("the number of logit positions", wanted.rows.size(), 0, wanted.logits.rows);
  require_equal("the number of positions", wanted.positions.size(), wanted.rows.size());
  require_equal("the logits' width", wanted.logits.width, rows.vocabulary);
  in_range("the sampled vocabulary", wanted.vocabulary, 1, rows.vocabulary);
  for (size_t i = 0; i < wanted.rows.size(); i++) {
    const int known = int(rows.at(wanted.rows[i]).tokens.size()) - known_after;
    in_range("a logit position", wanted.positions[i], 0, std::min(known, rows.context) - 1);
  }
}

// False at NaN or +infinity. The check rides on the copy, and the compiler vectorises both.
bool copy_if_finite(const float* __restrict from, float* __restrict to, int count) {
  int finite = 0;
  for (int i = 0; i < count; i++) finite += (to[i] = from[i]) < INFINITY;
  return finite == count;
}

void penalise(const Row& row, int length, std::vector<float>& logits) {
  const Sampling& s = row.sampling;
  if (s.repetition_penalty == 1 && s.presence_penalty == 0 && s.frequency_penalty == 0) return;
  thread_local std::vector<int> counts;  // 1 + the uses in the output; all 0 between calls
  counts.resize(logits.size());
  const int first = s.penalty_window > 0 ? std::max(length - s.penalty_window, 0) : 0;
  const int counted_from = s.penalty_window > 0 ? 0 : row.prompt_length;
  for (int i = first; i < length; i++) {
    int& count = counts[row.tokens[i]];
    count = std::max(count, 1) + (i >= counted_from);
  }
  for (int i = first; i < length; i++) {
    const int uses = std::exchange(counts[row.tokens[i]], 0) - 1;
    if (uses < 0) continue;
    float& logit = logits[row.tokens[i]];
    logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    if (uses > 0) logit -= s.frequency_penalty * uses + s.presence_penalty;
  }
}

// By the word, since a grammar allows nearly all tokens or nearly none.
void forbid(Indices mask, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const auto run = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    uint32_t forbidden = ~uint32_t(mask[first / 32]) & ~0u >> (32 - run.size());
    if (forbidden == ~0u) std::fill_n(run.begin(), 32, -INFINITY), forbidden = 0;
    for (; forbidden; forbidden &= forbidden - 1) run[std::countr_zero(forbidden)] = -INFINITY;
  }
}

// Calls `visit(id)` in order for each logit that is at least `floor`, which `visit` may raise.
template <class Visit>
void for_at_least(std::span<const float> logits, const float& floor, Visit visit) {
  constexpr int kRun = 32;
  for (int first = 0, size = logits.size(); first < size; first += kRun) {
    int hits = first + kRun > size;
    if (!hits)  // The compiler vectorises this, and few runs have any.
      for (int i = 0; i < kRun; i++) hits += logits[first + i] >= floor;
    for (int id = first; hits && id < std::min(first + kRun, size); id++)
      if (logits[id] >= floor) visit(id);
  }
}

// The ids of the `count` largest logits, the largest first. Fewer if the rest are NaN.
std::vector<int> top_ids(std::span<const float> logits, size_t count) {
  auto before = [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  std::vector<int> heap;
  float floor = -INFINITY;
  for_at_least(logits, floor, [&](int id) {
    heap.push_back(id);
    std::push_heap(heap.begin(), heap.end(), before);
    if (heap.size() <= count) return;
    std::pop_heap(heap.begin(), heap.end(), before);
    heap.pop_back();
    floor = logits[heap.front()];
  });
  std::sort_heap(heap.begin(), heap.end(), before);
  return heap;
}

int draw(const Kernels& kernels, std::span<const float> logits, const Sampling& s, int position) {
  const int size = logits.size();
  const float largest = kernels.largest(logits.data(), size);
  int likeliest = -1;
  for_at_least(logits, largest, [&](int id) { likeliest = likeliest < 0 ? id : likeliest; });
  if (!(s.temperature > 0) || !std::isfinite(largest)) return std::max(likeliest, 0);

  float floor = -FLT_MAX;
  if (s.top_k > 0 && s.top_k < size)
    floor = std::max(floor, logits[top_ids(logits, s.top_k).back()]);
  auto mass_above = [&](float bound) {
    return kernels.mass_above(logits.data(), size, largest, std::min(1 / s.temperature, FLT_MAX),
                              bound);
  };
  const float nucleus = s.top_p < 1 ? s.top_p * mass_above(std::nextafter(floor, -INFINITY)) : 0;
  const float least_z = s.min_p > 0 ? std::log(s.min_p) : -INFINITY;
  const uint32_t inner = mix(s.noise_key.first ^ mix<uint32_t>(position));
  const uint32_t outer = mix(s.noise_key.second ^ mix<uint32_t>(position));
  auto noise = [&](int id) {
    return -std::log(-std::log((float(mix(mix(id + inner) ^ outer) >> 9) + 0.5f) * 0x1p-23f));
  };
  thread_local std::vector<float> bounds;  // They spare nearly all tokens their two logarithms.
  bounds.resize(round_up(size, kPanel));
  kernels.bound_noisy(logits.data(), size, largest, s.temperature, floor, inner, outer,
                      bounds.data());

  // Top-p needs no sort: a winner outside the nucleus rules out every token that is no likelier.
  for (;;) {
    int winner = likeliest;
    float best = std::nextafter(noise(likeliest), -INFINITY);
    for_at_least({bounds.data(), logits.size()}, best, [&](int id) {
      const float z = (logits[id] - largest) / s.temperature;
      if (logits[id] < floor || z < least_z) return;
      if (const float noisy = z + noise(id); noisy > best) best = noisy, winner = id;
    });
    if (!(s.top_p < 1) || logits[winner] == largest || mass_above(logits[winner]) < nucleus)
      return winner;
    floor = std::nextafter(logits[winner], INFINITY);
  }
}

// What top-k and top-p keep, by the rule that `draw` follows without finding it.
float least_kept(const Kernels& kernels, std::span<const float> logits, const Sampling& s,
                 float largest) {
  const int size = logits.size();
  const float floor =
      s.top_k > 0 && s.top_k < size ? logits[top_ids(logits, s.top_k).back()] : -INFINITY;
  if (!(s.top_p < 1)) return floor;
  const float coldness = std::min(1 / s.temperature, FLT_MAX);
  auto mass_above = [&](float bound) {
    return kernels.mass_above(logits.data(), size, largest, coldness, bound);
  };
  float dropped = std::nextafter(std::max(floor, largest - 100 * s.temperature), -INFINITY);
  float kept = largest;
  const float nucleus = s.top_p * mass_above(std::nextafter(floor, -INFINITY));
  for (float middle; dropped < (middle = dropped / 2 + kept / 2) && middle < kept;)
    (mass_above(middle) < nucleus ? kept : dropped) = middle;
  return kept;
}

// Position i's logits after penalties, biases and the mask. Empty if they are not finite.
std::span<const float> adjusted(const Row& row, const LogitPositions& wanted, int i, Indices mask) {
  thread_local std::vector<float> logits;
  logits.resize(wanted.logits.width);
  if (!copy_if_finite(wanted.logits.row(i), logits.data(), wanted.vocabulary)) return {};
  penalise(row, wanted.positions[i] + 1, logits);
  for (auto [token, bias] : row.sampling.biases) logits[token] += bias;
  logits.resize(wanted.vocabulary);
  if (!mask.empty()) forbid(mask, logits);
  return logits;
}

void check(Rows& rows, const LogitPositions& wanted, const std::vector<Indices>& masks) {
  check(rows, wanted, 0);
  require_equal("the number of masks", masks.size(), wanted.rows.size());
  for (Indices mask : masks)
    if (!mask.empty())
      in_range("a mask's length", mask.size(), ceil_div(wanted.vocabulary, 32), kMaxExtent);
}

}  // namespace

void process(const Device& device, Rows& rows, const LogitPositions& wanted, Indices numbers,
             const std::vector<Indices>& masks) {
  check(rows, wanted, masks);
  for (int i : numbers) in_range("a position's number", i, 0, int64_t(masks.size()) - 1);
  device.for_each(numbers.size(), [&](int task) {
    const int i = numbers[task];
    const Row& row = rows.at(wanted.rows[i]);
    const Sampling& s = row.sampling;
    const auto logits = adjusted(row, wanted, i, masks[i]);
    if (logits.empty()) return;
    const float largest = device.kernels.largest(logits.data(), logits.size());
    const bool filters = s.temperature > 0 && std::isfinite(largest);
    const float least = filters ? least_kept(device.kernels, logits, s, largest) : -INFINITY;
    const float least_z = filters && s.min_p > 0 ? std::log(s.min_p) : -INFINITY;
    const float temperature = filters ? s.temperature : 1;
    float* const out = wanted.logits.row(i);
    std::transform(logits.begin(), logits.end(), out, [&](float x) {
      return x >= least && (x - largest) / temperature >= least_z ? x / temperature : -INFINITY;
    });
    std::fill(out + logits.size(), out + wanted.logits.width, -INFINITY);
  });
}

std::vector<int32_t> sample(const Device& device, Rows& rows, const LogitPositions& wanted,
                            const std::vector<Indices>& masks) {
  check(rows, wanted, masks);
  std::vector<int32_t> drawn(masks.size());
  device.for_each(drawn.size(), [&](int i) {
    const Row& row = rows.at(wanted.rows[i]);
    const auto logits = adjusted(row, wanted, i, masks[i]);
    drawn[i] =
        logits.empty() ? -1 : draw(device.kernels, logits, row.sampling, wanted.positions[i] + 1);
  });
  for (size_t i = 0; i < drawn.size(); i++) {
    std::vector<int32_t>& tokens = rows.at(wanted.rows[i]).tokens;
    tokens.resize(std::max<size_t>(tokens.size(), wanted.positions[i] + 2));
    tokens[wanted.positions[i] + 1] = std::max(drawn[i], 0);
  }
  return drawn;
}

Scores score(const Device& device, Rows& rows, const LogitPositions& wanted, int top) {
  check(rows, wanted, 1);
  in_range("the number of top logprobs", top, 0, 1024);
  const size_t count = wanted.rows.size();
  Scores scores{std::vector<float>(count), std::vector<float>(count * top, -INFINITY),
                std::vector<int32_t>(count), std::vector<int32_t>(count * top)};
  device.for_each(count, [&](size_t i) {
    const float* logits = wanted.logits.row(i);
    const int size = wanted.vocabulary, all = wanted.logits.width;
    const float largest = device.kernels.largest(logits, all);
    const float log_mass = std::log(device.kernels.mass_above(logits, all, largest, 1, -INFINITY));
    const float own = logits[rows.at(wanted.rows[i]).tokens[wanted.positions[i] + 1]];
    scores.logprobs[i] = own - largest - log_mass;
    scores.ranks[i] = 1 + std::count_if(logits, logits + size, [&](float x) { return x > own; });
    if (top == 0) return;
    size_t place = i * top;
    for (int id : top_ids({logits, size_t(size)}, top)) {
      scores.top_ids[place] = id;
      scores.top_logprobs[place++] = logits[id] - largest - log_mass;
    }
  });
  return scores;
}

}  // namespace tandem
