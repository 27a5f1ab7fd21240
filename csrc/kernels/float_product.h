// sums[rows][32] += x[rows][depth] * panel, for F32, F16 and BF16 weights.
//
// The panel is taken in slices that fit the first-level cache. While every tile of rows passes over
// one slice, the next is fetched at an even pace, so memory and arithmetic overlap in any batch.
#pragma once

#include "tiles.h"

namespace {

#ifdef TANDEM_AMX
constexpr bool kBf16Tiles = true;
#else
constexpr bool kBf16Tiles = false;
#endif

// Of a pair of inputs, the weights of the first or the second, for the outputs from `output` on.
template <Type T, int Second>
TANDEM_INLINE Floats load_weights(const uint8_t* pair, int output) {
  if constexpr (T == Type::BF16) {
    Ints both = load<Ints>(pair + output * 4);
    return Floats(Second ? both & -0x10000 : both << 16);
  } else if constexpr (T == Type::F16) {
    return load_halves((const uint16_t*)pair + Second * kPanel + output);
  } else {
    return load((const float*)pair + Second * kPanel + output);
  }
}

template <Type T>
void float_product(const Panel& panel, const Inputs& x, float* sums) {
  constexpr int kPairBytes = 2 * kPanel * format_of(T).bits / 8;
  constexpr int kSliceBytes = 16384, kSlice = 2 * kSliceBytes / kPairBytes;
  const int tiles = ceil_div(x.rows, kTileRows);
  const int passes = tiles * kPanelVectors / tile_width(x.rows / tiles);
  const size_t pace = ceil_div(kPairBytes, passes), stride = x.stride, gap = panel.stream_bytes;

  for (int first = 0; first < panel.depth; first += kSlice) {
    const uint8_t* slice = panel.streams + panel.offset(first / 2, kPairBytes);
    const int depth = min(kSlice, panel.depth - first);
    size_t ahead = passes == 1 ? 512 : kSliceBytes / kStreams;
    for_tiles(x.rows, [&]<int Rows, int Width>(int row, int output) INLINED {
      const float* inputs = x.floats + row * stride + first;
      const uint8_t* pair = slice + output * (T == Type::F16 ? 2 : 4);
      Tile<Rows, Width> tile;
      tile.read(sums + row * kPanel + output, kPanel);
      size_t lead = ahead - (pair - slice);
      for (size_t left = depth / 2; left > 0; left--) {
        UNROLLED for (int line = 0; line < kPairBytes * Width / kPanelVectors; line += kCacheLine)
          prefetch(pair, lead + line);
        tile.add(inputs, stride, [&](int v) INLINED { return load_weights<T, 0>(pair, v * kLanes); });
        tile.add(inputs + 1, stride, [&](int v) INLINED { return load_weights<T, 1>(pair, v * kLanes); });
        inputs = opaque(inputs + 2);
        pair += gap;
        if (left % kStreams == 1) pair -= kStreams * gap - kPairBytes, lead += pace - kPairBytes;
      }
      ahead += depth / (2 * kStreams) * pace;
      tile.write(sums + row * kPanel + output, kPanel);
    });
  }
}

template <Type T>
void read_float_output(const Panel& panel, int output, float* weights) {
  constexpr int kPairBytes = 2 * kPanel * format_of(T).bits / 8;
  constexpr int kPairs = T == Type::BF16 && kBf16Tiles ? kBlock / 2 : 1;
  const int lane = output % kLanes;
  for (int i = 0; i < panel.depth / 2; i++) {
    const uint8_t* pair = panel.streams + panel.offset(i / kPairs, kPairs * kPairBytes) + i % kPairs * kPairBytes;
    weights[2 * i] = load_weights<T, 0>(pair, output - lane)[lane];
    weights[2 * i + 1] = load_weights<T, 1>(pair, output - lane)[lane];
  }
}

}  // namespace
