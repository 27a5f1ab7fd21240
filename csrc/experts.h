// A mixture of experts. A token's route is a row with a weight for every expert, most of them zero.
#pragma once

#include <vector>

#include "inputs.h"

namespace tandem {

constexpr int kMaxExperts = 4096;

// See graph/nodes.py.
struct Routing {
  int top_k;
  bool renormalise, sigmoid = false;
  std::vector<float> choice_bias, expert_scales;  // may be empty

  void check(int experts) const;
  // Turns one token's router logits into its route.
  void choose(const Kernels& kernels, float* logits, int experts) const;
};

// Expert e is down[e](activation(gate[e](x)) * up[e](x)).
class Experts {
 public:
  Experts(const Device& device, std::vector<Matrix> gate, std::vector<Matrix> up,
          std::vector<Matrix> down, Activation activation);

  int count() const { return up_.size(); }
  int inputs() const { return input_forms_.width; }
  int outputs() const { return down_[0].outputs; }

  // Adds scale * weight * expert(x) to the first `rows` rows of `out`. Each token takes its
  // experts in the order of their ids, so its bits do not depend on the other rows. Returns how
  // many experts took part.
  int add(const Buffer& x, const Buffer& routes, int rows, float scale, const Buffer& out,
          Scratch& scratch) const;

 private:
  struct Group;

  void multiply(const std::vector<Group>& wave) const;

  const Device& device_;
  std::vector<Matrix> gate_, up_, down_;
  Activation activation_;
  InputForms input_forms_, hidden_forms_;
  size_t result_stride_;
};

}  // namespace tandem
