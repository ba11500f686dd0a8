// The micro-kernels for AMX, whose eight registers each hold 16 cells. Four have sums, two rows of
// couples, and two have cells of couples. As for dot products, the instructions are a parameter:
//   configure(shapes), release()
//   zero<t>(), load<t>(from, pitch), store<t>(to, pitch), with pitches in bytes
//   multiply<sums, rows, cells>()   sums[r][lane] += sum over k of rows[r][k] . cells[k][lane]
#pragma once

#include "cpu/contraction/bfloat16/multiply_dots.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

// As ldtilecfg reads it.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

inline constexpr int kTileChunk = 2 * kCell;
inline constexpr Index kCellPitch = kCell * sizeof(float);

// Two registers of rows by up to two of cells. Other libraries have shapes of their own, so these
// hold only while it lives.
template <class Instructions>
class TileSums {
 public:
  struct Operand {
    const void* first;
    const void* second;  // That of the cells may be null.
    Index pitch;
  };

  TileSums() {
    static constexpr TileShapes kShapes;
    Instructions::configure(kShapes);
  }
  ~TileSums() { Instructions::release(); }
  TileSums(const TileSums&) = delete;
  TileSums& operator=(const TileSums&) = delete;

  TAILFUSE_INLINE void clear() const {
    unrolled<4>([](auto t) __attribute__((always_inline)) { Instructions::template zero<t>(); });
  }

  TAILFUSE_INLINE void add(const Operand& rows, const Operand& cells) const {
    Instructions::template load<4>(rows.first, rows.pitch);
    Instructions::template load<6>(cells.first, cells.pitch);
    Instructions::template multiply<0, 4, 6>();
    Instructions::template load<5>(rows.second, rows.pitch);
    Instructions::template multiply<2, 5, 6>();
    if (cells.second == nullptr) return;
    Instructions::template load<7>(cells.second, cells.pitch);
    Instructions::template multiply<1, 4, 7>();
    Instructions::template multiply<3, 5, 7>();
  }

  // As 32 rows of two cells, kPanelRows apart.
  TAILFUSE_INLINE void store(float* to) const {
    unrolled<4>([&](auto t) __attribute__((always_inline)) {
      Instructions::template store<t>(to + t / 2 * kCell * kPanelRows + t % 2 * kCell,
                                      kPanelRows * sizeof(float));
    });
  }
};

template <class Instructions>
void multiply_rows_in_tiles(const bfloat16::RowProduct& product) {
  const TileSums<Instructions> sums;
  const char* const ahead = static_cast<const char*>(product.ahead);
  for (Index lane = 0; lane < product.lanes; lane += Index{2} * kCell) {
    sums.clear();
    for (Index k = 0; k < product.depth; k += kLineTerms) {
      for (Index r = 0; lane == 0 && r < kTileChunk; ++r)
        __builtin_prefetch(
            ahead + r * product.ahead_pitch + k / kLineTerms * product.ahead_per_line, 0, 2);
      const float* const cells = product.panel + k / 2 * product.lanes + lane;
      sums.add({product.weights + k, product.weights + kCell * product.pitch + k,
                product.pitch * Index{sizeof(Bfloat16)}},
               {cells, lane + kCell < product.lanes ? cells + kCell : nullptr,
                product.lanes * Index{sizeof(float)}});
    }
    sums.store(product.out + lane);
  }
}

// A Product's rows lie anywhere, and its runs have any length. So each 16 terms of a chunk of rows
// are gathered, and fewer are padded with zeros, as are their weights.
template <class Instructions>
void add_run(const TileSums<Instructions>& sums, const Product& product, const TapRun& run,
             const Row* rows, Index count, Index slab) {
  alignas(64) float gathered[kTileChunk][kCell];
  alignas(64) float padded[2][kCell][kCell];
  const int slabs = product.channels > (slab + 1) * kCell ? 2 : 1;
  const Index terms = run.taps * product.depth;
  for (Index k = 0; k < terms; k += kCell) {
    for (Index r = 0; r < kTileChunk; ++r)
      load_first(product.input + run.input + rows[r < count ? r : 0].input + k, terms - k)
          .store(gathered[r]);
    const float* weights[2] = {};
    for (int s = 0; s < slabs; ++s) {
      weights[s] =
          product.weights + (slab + s) * product.weights_per_slab + run.weights + k * kCell;
      if (k + kCell <= terms) continue;
      for (Index i = 0; i < kCell; ++i)
        (k + i < terms ? Vec::load(weights[s] + i * kCell) : Vec(0.0f)).store(padded[s][i]);
      weights[s] = padded[s][0];
    }
    sums.add({gathered[0], gathered[kCell], kCellPitch}, {weights[0], weights[1], kCellPitch});
  }
}

template <class Instructions>
void multiply_in_tiles(const Product& product) {
  const TileSums<Instructions> sums;
  alignas(64) float made[kTileChunk * kPanelRows];
  const int slabs = (product.channels + kCell - 1) / kCell;
  for (Index first = 0; first < product.row_count; first += kTileChunk) {
    const Row* const rows = product.rows + first;
    const Index count =
        product.row_count - first < kTileChunk ? product.row_count - first : kTileChunk;
    for (Index slab = 0; slab < slabs; slab += 2) {
      sums.clear();
      for (Index i = 0; i < product.run_count; ++i)
        add_run(sums, product, product.runs[i], rows, count, slab);
      sums.store(made + slab * kCell);
    }
    for (Index r = 0; r < count; ++r) {
      for (int slab = 0; slab < slabs; ++slab) {
        Vec sum = Vec::load(made + r * kPanelRows + Index{slab} * kCell);
        const Index at = rows[r].out + slab * product.out_per_slab;
        finish_sums(product, [&](auto body) { body(sum, at, slab); });
        sum.store(product.out + at);
      }
    }
  }
}

// The processors that have AMX also have the other's conversion.
template <class Instructions>
inline constexpr Bfloat16Unit kTileUnit = {.name = "AMX tiles",
                                           .is_granted = Instructions::is_granted,
                                           .groups_terms = true,
                                           .multiply = multiply_in_tiles<Instructions>,
                                           .multiply_rows = multiply_rows_in_tiles<Instructions>,
                                           .chunk = kTileChunk,
                                           .round_rows = round_rows<Instructions>,
                                           .couple_cells = couple_cells<Instructions>};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
