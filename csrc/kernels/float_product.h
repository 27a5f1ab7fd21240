// sums[rows][32] += x[rows][depth] * panel, for F32, F16 and BF16 weights.
//
// The panel is taken in slices that fit the first-level cache. While every tile of rows passes over
// one slice, the next is fetched at an even pace, so memory and arithmetic overlap in any batch.
#pragma once

#include "tiles.h"

namespace {

// The weights of input `even + Odd`, for the outputs from `output` on.
template <Type T, int Odd>
TANDEM_INLINE Floats load_weights(const uint8_t* panel, size_t even, int output) {
  if constexpr (T == Type::BF16) {
    Ints pairs = load<Ints>(panel + even * kPanel * 2 + output * 4);
    return Floats(Odd ? pairs & -0x10000 : pairs << 16);
  } else if constexpr (T == Type::F16) {
    return load_halves((const uint16_t*)panel + (even + Odd) * kPanel + output);
  } else {
    return load((const float*)panel + (even + Odd) * kPanel + output);
  }
}

template <Type T>
void float_product(const Panel& panel, const Inputs& x, float* sums) {
  constexpr int kInputBytes = kPanel * format_of(T).bits / 8;
  constexpr int kSliceBytes = 16384, kSlice = kSliceBytes / kInputBytes;
  const int tiles = ceil_div(x.rows, kTileRows);
  const int passes = tiles * kPanelVectors / tile_width(x.rows / tiles);
  const size_t pace = ceil_div(2 * kInputBytes, passes), stride = x.stride;

  for (int first = 0; first < panel.depth; first += kSlice) {
    const uint8_t* slice = panel.data + size_t(first) * kInputBytes;
    const size_t depth = min(kSlice, panel.depth - first);
    size_t ahead = passes == 1 ? 2048 : kSliceBytes;
    for_tiles(x.rows, [&]<int Rows, int Width>(int row, int output) INLINED {
      const float* inputs = x.floats + row * stride + first;
      Tile<Rows, Width> tile;
      tile.read(sums + row * kPanel + output, kPanel);
      for (size_t k = 0; k < depth; k += 2, ahead += pace) {
        UNROLLED for (int i = 0; i < 2 * kInputBytes * Width / kPanelVectors; i += kCacheLine)
            prefetch(slice, ahead + i);
        tile.add(inputs + k, stride,
                 [&](int v) INLINED { return load_weights<T, 0>(slice, k, output + v * kLanes); });
        tile.add(inputs + k + 1, stride,
                 [&](int v) INLINED { return load_weights<T, 1>(slice, k, output + v * kLanes); });
      }
      tile.write(sums + row * kPanel + output, kPanel);
    });
  }
}

template <Type T>
void read_float_output(const Panel& panel, int output, float* weights) {
  const int lane = output % kLanes;
  for (int k = 0; k < panel.depth; k += 2) {
    weights[k] = load_weights<T, 0>(panel.data, k, output - lane)[lane];
    weights[k + 1] = load_weights<T, 1>(panel.data, k, output - lane)[lane];
  }
}

}  // namespace
