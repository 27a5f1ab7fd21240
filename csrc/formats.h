// How weights, quantized activations and KV pages lie in memory, on every instruction set.
//
// A matrix is cut into panels of 32 outputs, and a panel holds those outputs side by side for one
// input after another. Vectors run across outputs, so each output sums its inputs in order: one
// kernel serves any number of rows and gives the same bits in any batch.
//
// A panel is a sequence of pieces:
//
//   F32, F16   [2 inputs][32]
//   BF16       [32][2 inputs], so that a shift or a mask widens either. For AMX, 16 of these
//   F8_E4M3    [32][2 inputs], and so is I16
//   quantized  a block of 32 inputs: its scales, then `bits` planes of [32][4] bytes. K-quants also
//              have, stored apart, two float16 [32] factors for every 8 blocks
//
// The types from INT4 on have instead a 32-bit word [32] for every 1, 2, 4 or 8 blocks: a float32
// factor, whose lowest byte is the zero in INT4 and INT8.
//
// A matrix's pieces are dealt in turn to one or four regions of memory, which a core then reads as
// that many streams at once. See kernels/fetching.h.
//
// Four consecutive inputs are a quad. The first planes hold the low eight, four or two bits of quad
// after quad, from the lowest bit of each byte up. The others hold the remaining bits likewise.
// In a `paired` layout a quad is instead two inputs from each half of the block.
#pragma once

#include <cstddef>
#include <cstdint>

// Code that kernels share with the rest must never be emitted out of line: the linker could then
// pick the copy that was compiled for an instruction set this machine lacks.
#define TANDEM_INLINE inline __attribute__((always_inline))

namespace tandem {

constexpr int kPanel = 32;
constexpr int kBlock = 32;
constexpr int kSuperBlocks = 8;
constexpr int kPlaneBytes = 4 * kPanel;
constexpr int kRegions = 4;
constexpr int kPage = 16;
constexpr int kMaxMatmulRows = 128;
constexpr int kMaxSlice = 256;

TANDEM_INLINE constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
TANDEM_INLINE constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }
// A mask of the low `bits` bits in each of four bytes.
TANDEM_INLINE constexpr uint32_t each_byte(int bits) { return 0x01010101u * ((1 << bits) - 1); }

enum class Type {
  F32,
  F16,
  BF16,
  Q8_0,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  INT4,
  INT8,
  NVFP4,
  LEVELS3,
  LEVELS4,
  F8_E4M3,
  I16
};

// A quantized weight is scale * (q - zero) + minimum, where q is stored or picked from 16 levels.
enum class Scales {
  None,
  Half,         // a float16 scale
  HalfWithMin,  // a float16 scale, then a float16 minimum
  Exponent,     // a byte e, for a scale of 2^(e - 128)
  Byte,         // an int8 scale, times the first factor
  ByteWithMin,  // an int8 scale, then an int8 minimum, each times its factor
  BytePair,     // an int8 scale for each 16 inputs, times the first factor
  NibblePairs,  // as ByteWithMin, but for each 16 inputs, in the low and high half of a byte
  Word,         // only the word's factor
  FloatPair,    // an E4M3 scale for each 16 inputs, times the word's factor
};

struct Format {
  const char* name;
  int bits;
  Scales scales;
  int zero;
  int file_inputs, file_bytes;  // of one block, as checkpoints store it
  int level_bits = 0;           // of q, if it is picked from `levels`
  int8_t levels[16] = {};
  bool words = false;       // Its rows come with each q apart; see matrix.h.
  bool own_levels = false;  // Each matrix brings its `levels`.

  TANDEM_INLINE constexpr bool quantized() const { return scales != Scales::None; }
  TANDEM_INLINE constexpr bool has_factors() const { return file_inputs > kBlock; }
  TANDEM_INLINE constexpr int scale_bytes() const {
    if (scales == Scales::Word) return 0;
    if (scales == Scales::Exponent || scales == Scales::Byte) return kPanel;
    return !quantized() ? 0 : (scales == Scales::HalfWithMin ? 4 : 2) * kPanel;
  }
  TANDEM_INLINE constexpr int low_bits() const { return bits == 8 ? 8 : bits < 4 ? 2 : 4; }
  TANDEM_INLINE constexpr int block_bytes() const { return scale_bytes() + bits * kPlaneBytes; }
};

#define TANDEM_IQ4_LEVELS {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
// Twice the values of a four-bit float, plus a zero, since only 8-bit levels may be negative.
#define TANDEM_MXFP4_LEVELS {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}
#define TANDEM_NVFP4_LEVELS {32, 33, 34, 35, 36, 38, 40, 44, 32, 31, 30, 29, 28, 26, 24, 20}

constexpr Format kFormats[] = {
    {"F32", 32, Scales::None, 0, 1, 4},
    {"F16", 16, Scales::None, 0, 1, 2},
    {"BF16", 16, Scales::None, 0, 1, 2},
    {"Q8_0", 8, Scales::Half, 0, 32, 34},
    {"Q4_0", 4, Scales::Half, 8, 32, 18},
    {"Q4_1", 4, Scales::HalfWithMin, 0, 32, 20},
    {"Q5_0", 5, Scales::Half, 16, 32, 22},
    {"Q5_1", 5, Scales::HalfWithMin, 0, 32, 24},
    {"Q2_K", 2, Scales::NibblePairs, 0, 256, 84},
    {"Q3_K", 3, Scales::BytePair, 4, 256, 110},
    {"Q4_K", 4, Scales::ByteWithMin, 0, 256, 144},
    {"Q5_K", 5, Scales::ByteWithMin, 0, 256, 176},
    {"Q6_K", 6, Scales::BytePair, 32, 256, 210},
    {"IQ4_NL", 4, Scales::Half, 0, 32, 18, 8, TANDEM_IQ4_LEVELS},
    {"IQ4_XS", 4, Scales::Byte, 0, 256, 136, 8, TANDEM_IQ4_LEVELS},
    {"MXFP4", 4, Scales::Exponent, 12, 32, 17, 5, TANDEM_MXFP4_LEVELS},
    {"INT4", 4, Scales::Word, 0, 1, 1, 0, {}, true},
    {"INT8", 8, Scales::Word, 0, 1, 1, 0, {}, true},
    {"NVFP4", 4, Scales::FloatPair, 32, 1, 1, 6, TANDEM_NVFP4_LEVELS, true},
    {"LEVELS3", 3, Scales::BytePair, 0, 1, 1, 8, {}, true, true},
    {"LEVELS4", 4, Scales::BytePair, 0, 1, 1, 8, {}, true, true},
    {"F8_E4M3", 8, Scales::None, 0, 1, 1, 0, {}, true},
    {"I16", 16, Scales::None, 0, 1, 2, 0, {}, true},
};

TANDEM_INLINE constexpr Format format_of(Type type) { return kFormats[int(type)]; }

// Calls `body.operator()<type>()`.
template <int Index = 0, class Body>
TANDEM_INLINE void with_type(Type type, Body&& body) {
  if (type == Type(Index)) return body.template operator()<Type(Index)>();
  if constexpr (Index + 1 < sizeof kFormats / sizeof(Format)) with_type<Index + 1>(type, body);
}

// What differs between instruction sets in how they want a matrix to lie.
struct Layout {
  bool one_stream;  // unless the weights have five or six bits
  bool bf16_tiles;  // BF16 weights come in pieces of a whole block
  bool paired;      // A lane keeps a 16-bit sum for each half of a block.

  bool operator==(const Layout&) const = default;
  TANDEM_INLINE constexpr int streams(Type type) const {
    return type == Type::I16 || (one_stream && format_of(type).bits % 4 == 0) ? 1 : kRegions;
  }
  TANDEM_INLINE constexpr bool tiled(Type type) const { return bf16_tiles && type == Type::BF16; }
  TANDEM_INLINE constexpr bool needs_headroom(Type type) const {
    return paired && format_of(type).level_bits == 8;
  }
  // Which of a block's inputs stands in this place.
  TANDEM_INLINE constexpr int input_at(int place) const {
    return paired ? place / 4 * 2 + place % 2 + place / 2 % 2 * (kBlock / 2) : place;
  }
};

// `gap` is the distance between streams. The test spares packing a division.
TANDEM_INLINE constexpr size_t piece_offset(size_t piece, size_t bytes, int streams, size_t gap) {
  return streams == 1 ? piece * bytes : piece % kRegions * gap + piece / kRegions * bytes;
}

struct Panel {
  Type type;
  int depth;  // inputs, padded to whole blocks
  uint8_t* start;
  size_t stream_bytes, first_piece;
  uint16_t* factors;
  const float* bias;  // 32 values
  int word_shift;     // from a block's index to its word's
  const int8_t* levels;

  // Counting on past the last piece leads into the next panel.
  TANDEM_INLINE size_t offset(size_t piece, size_t piece_bytes, int streams) const {
    return piece_offset(first_piece + piece, piece_bytes, streams, stream_bytes);
  }
  TANDEM_INLINE uint16_t* factors_of(size_t block) const {
    return factors + block / kSuperBlocks * 2 * kPanel;
  }
  TANDEM_INLINE uint16_t* words_of(size_t block) const {
    return factors + (block >> word_shift) * 2 * kPanel;
  }
};

// 32 activations of one row, as quantized weights read them.
struct InputBlock {
  int8_t values[kBlock];
  float scale;
  float sum;           // of `values`
  float half_sums[2];  // of the first and the last 16
  // In a paired layout: minus 4, and minus 32, times each of those. See `Arithmetic`.
  int16_t offsets[2][2];
};

// Some activations of one row, as I16 weights read them.
constexpr float kIntNorm = 32700;
struct IntSlice {
  alignas(64) int16_t values[kMaxSlice];
  float scale;
};

// Rows of activations, in whichever forms the weights need.
struct Inputs {
  int rows;
  float* slices;       // rows * round_up(depth, kMaxSlice)
  InputBlock* blocks;  // [depth / 32][rows], readable for 16 more
  uint16_t* bfloats;   // [depth / 32][round_up(rows, 16)][32]
  IntSlice* ints;      // [depth / kMaxSlice][rows]
  bool headroom;       // `blocks` are scaled down for weights that need it
};

// One head's share of a KV page is float16 keys [head_dim][16 slots], then values
// [head_dim / 16][16 slots][16], so that both matmuls of attention also run across outputs.
TANDEM_INLINE constexpr int key_halves(int head_dim) { return round_up(head_dim, 16) * kPage; }

}  // namespace tandem
