// The models follow the pseudo-code in Intel's manual. These instructions round to nearest even,
// and take and give 0 for a subnormal. The model of AMX also aborts where the real one would fault.
#include "cpu/modelled/units.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "cpu/contraction/bfloat16/multiply_tiles.h"

namespace tailfuse::cpu::modelled {
namespace {

float flushed(float x) { return std::abs(x) < FLT_MIN ? std::copysign(0.0f, x) : x; }

// sum + x * w, with one half of each couple.
float add_product(float sum, float x, float w, int half) {
  const auto term = [&](float couple) {
    return flushed(std::bit_cast<float>(std::bit_cast<std::uint32_t>(couple) >> 16 * half << 16));
  };
  return flushed(std::fma(term(x), term(w), flushed(sum)));
}

struct Registers {
  TileShapes shapes;
  float tiles[8][kCell][kCell] = {};
};
thread_local std::optional<Registers> registers;

auto& tile(int number) {
  if (!registers || registers->shapes.rows[number] != kCell ||
      registers->shapes.bytes[number] != kCellPitch)
    std::abort();
  return registers->tiles[number];
}

struct Model {
  [[gnu::noinline]] static void dot(Vec& sum, const Vec& x, const Vec& w) {
    for (int i = 0; i < kCell; ++i)
      sum.raw[i] =
          add_product(add_product(sum.raw[i], x.raw[i], w.raw[i], 1), x.raw[i], w.raw[i], 0);
  }

  [[gnu::noinline]] static Vec rounded(const Vec& low, const Vec& high) {
    Bfloat16 all[kLineTerms];
    for (int i = 0; i < kLineTerms; ++i)
      all[i] = Bfloat16(flushed(i < kCell ? low.raw[i] : high.raw[i - kCell]));
    return std::bit_cast<Floats>(all);
  }

  static bool is_granted() { return true; }
  static void configure(const TileShapes& shapes) {
    if (shapes.palette != 1 || shapes.rows[8] != 0 || shapes.bytes[8] != 0) std::abort();
    registers = Registers{shapes};
  }
  static void release() { registers.reset(); }
  template <int kTile>
  static void zero() {
    std::memset(tile(kTile), 0, sizeof tile(kTile));
  }
  template <int kTile>
  static void load(const void* from, Index pitch) {
    for (int row = 0; row < kCell; ++row)
      std::memcpy(tile(kTile)[row], static_cast<const char*>(from) + row * pitch, kCellPitch);
  }
  template <int kTile>
  static void store(void* to, Index pitch) {
    for (int row = 0; row < kCell; ++row)
      std::memcpy(static_cast<char*>(to) + row * pitch, tile(kTile)[row], kCellPitch);
  }
  template <int kSums, int kRows, int kCells>
  static void multiply() {
    static_assert(kSums != kRows && kSums != kCells && kRows != kCells);
    multiply(tile(kSums), tile(kRows), tile(kCells));
  }

  // The low halves and the high ones have a sum each, which join the old one at the end.
  [[gnu::noinline]] static void multiply(float (*sums)[kCell], float (*rows)[kCell],
                                         float (*cells)[kCell]) {
    for (int i = 0; i < kCell * kCell; ++i) {
      float parts[2] = {};
      for (int k = 0; k < kLineTerms; ++k)
        parts[k % 2] =
            add_product(parts[k % 2], rows[i / kCell][k / 2], cells[k / 2][i % kCell], k % 2);
      float& sum = sums[i / kCell][i % kCell];
      sum = flushed(flushed(sum) + flushed(parts[0] + parts[1]));
    }
  }
};

}  // namespace

constinit const Bfloat16Unit kDots = kDotUnit<Model>;
constinit const Bfloat16Unit kTiles = kTileUnit<Model>;

}  // namespace tailfuse::cpu::modelled
