// Weights, repacked from a checkpoint's rows into the panels of formats.h.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "device.h"

namespace tandem {

Type type_named(const std::string& name);

class Matrix {
 public:
  // `data` holds `outputs` rows of type `stored`. Float rows may be `packed` as Q8_0 or Q4_0.
  // `bias` may be empty. In a type with words, a row is the weights of whole blocks (bytes, or
  // I16), then each block's scales, then a word for every `word_inputs`.
  Matrix(Device& device, Type stored, Type packed, int outputs, int inputs,
         std::span<const uint8_t> data, std::span<const float> bias, int word_inputs = kBlock,
         const std::array<int8_t, 16>& levels = {});

  int panels() const { return ceil_div(outputs, kPanel); }
  size_t bytes() const { return panels() * (pieces_ * piece_bytes_ + factor_halves_ * 2); }
  void check_layout(const Layout& wanted) const {
    require(layout == wanted, "a matrix was packed for another instruction set");
    if (!order.empty()) require_equal("an order's length", order.size(), inputs);
    for (int input : order) in_range("an input's index", input, 0, inputs - 1);
  }
  Panel panel(size_t index) const {
    return {.type = type,
            .depth = round_up(inputs, kBlock),
            .start = weights_.get(),
            .stream_bytes = stream_bytes_,
            .first_piece = index * pieces_,
            .factors = (uint16_t*)factors_.get() + index * factor_halves_,
            .bias = (const float*)bias_.get() + (has_bias_ ? index * kPanel : 0),
            .word_shift = word_shift_,
            .levels = levels_.data()};
  }

  Type type;
  int outputs, inputs;
  Layout layout;
  // If not empty, column j multiplies input order[j].
  std::vector<int> order;

 private:
  size_t pieces_, factor_halves_;  // of each panel
  size_t piece_bytes_, stream_bytes_;
  bool has_bias_;
  int word_shift_;
  std::array<int8_t, 16> levels_;
  Memory weights_, factors_, bias_;
};

}  // namespace tandem
