// Weights, repacked from a checkpoint's rows into the panels of formats.h.
#pragma once

#include <span>

#include "device.h"

namespace tandem {

Type type_named(const std::string& name);

class Matrix {
 public:
  // `data` holds `outputs` rows of type `stored`. Float rows may be `packed` as Q8_0 or Q4_0.
  // `bias` may be empty.
  Matrix(Device& device, Type stored, Type packed, int outputs, int inputs,
         std::span<const uint8_t> data, std::span<const float> bias);

  int panels() const { return ceil_div(outputs, kPanel); }
  size_t bytes() const { return panels() * panel_bytes_; }
  Panel panel(int index) const {
    return {type, round_up(inputs, kBlock), memory_.get() + index * panel_bytes_,
            (const float*)bias_.get() + (has_bias_ ? index * kPanel : 0)};
  }

  Type type;
  int outputs, inputs;

 private:
  size_t panel_bytes_;
  bool has_bias_;
  Memory memory_, bias_;
};

}  // namespace tandem
