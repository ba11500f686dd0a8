// The micro-kernel under Winograd, which lays out its own input. Its rows are evenly
// spaced cells, so they need no registers for their addresses.
#pragma once

#include "cpu/contraction/winograd/kernels.h"
#include "cpu/kernels/multiply.h"

namespace tailfuse::cpu::TAILFUSE_ISA {

using namespace winograd;

constexpr int most_cell_rows(int slabs) {
  const int fit = kAccumulators / (slabs * kVecsPerCell);
  return fit < kMostCellRows ? fit : kMostCellRows;
}

// Where one chunk of rows of one point has its operands.
struct CellChunk {
  const float* input;
  const float* weights;
  float* out;
  const float* next_weights;
};

template <int kRows, int kSlabs>
TAILFUSE_INLINE void multiply_chunk(const CellProduct& product, CellChunk chunk) {
  constexpr int kVecs = kSlabs * kVecsPerCell;
  Vec sums[kRows][kVecs];
  TAILFUSE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TAILFUSE_UNROLL
    for (int v = 0; v < kVecs; ++v) sums[r][v] = 0.0f;
  }
  const CellRun* run = product.runs;
  do {
    const float* weights = chunk.weights + run->weights;
    const float* input = chunk.input + run->input;
    const float* ahead = chunk.next_weights + run->weights;
    for_each_term<kRows * kVecs>(
        input, run->depth,
        [&](auto k) __attribute__((always_inline)) {
          __builtin_prefetch(ahead + k * kCell);
          Vec w[kVecs];
          load_panel(w, weights + k * kCell, product.weights_per_slab);
          TAILFUSE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vec x = input[Index{r} * kCell + k];
            TAILFUSE_UNROLL
            for (int v = 0; v < kVecs; ++v) accumulate(sums[r][v], x, w[v]);
          }
        },
        [&](Index floats) __attribute__((always_inline)) {
          weights += floats;
          ahead += floats;
        });
  } while (++run != product.runs + product.run_count);

  const auto finish = [&](auto value) __attribute__((always_inline)) {
    float* out = chunk.out;
    TAILFUSE_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab, out += product.out_per_slab) {
      asm volatile("" : "+r"(out));  // Or it works out every address beforehand, and spills them.
      TAILFUSE_UNROLL
      for (int i = 0; i < kRows * kVecsPerCell; ++i) {
        float* to = out + Index{i} * kWidth;
        value(sums[i / kVecsPerCell][slab * kVecsPerCell + i % kVecsPerCell], to).store(to);
      }
    }
  };
  if (product.accumulates) {
    finish([](Vec sum, const float* old) { return sum + Vec::load(old); });
  } else {
    finish([](Vec sum, const float*) { return sum; });
  }
}

// The longer chunks have kRows rows.
template <int kRows, int kSlabs>
void multiply_points(const CellProduct& shared) {
  if constexpr (kRows > 1) {
    if (shared.split.rows < kRows) return multiply_points<kRows - 1, kSlabs>(shared);
  }
  const CellProduct product = shared;
  Stretches stretches = *product.stretches;
  for (Index p = 0; p < product.point_count; ++p) {
    CellChunk chunk{
        product.input + product.points[p].input, product.weights + product.points[p].weights,
        product.out + p * product.out_per_point, product.weights + product.points[p + 1].weights};
    for (Index i = 0; i < product.split.chunks; ++i) {
      fetch_some(stretches);
      const bool longer = i < product.split.longer;
      if (longer) {
        multiply_chunk<kRows, kSlabs>(product, chunk);
      } else if constexpr (kRows > 1) {
        multiply_chunk<kRows - 1, kSlabs>(product, chunk);
      }
      const Index floats = Index{longer ? kRows : kRows - 1} * kCell;
      chunk.input += floats;
      chunk.out += floats;

      if (i + 1 < kSlabs) chunk.next_weights += product.weights_per_slab;
    }
  }
  product.stretches->next = stretches.next;
}

inline constexpr int kMostShallowTerms = 8;

// One chunk of rows with one short run, whose weights stay in the cache. The loops of the general
// kernel would take nearly as many instructions as its products.
template <int kRows, int kSlabs>
void multiply_shallow(const CellProduct& shared) {
  if constexpr (kRows > 1) {
    if (shared.split.rows < kRows) return multiply_shallow<kRows - 1, kSlabs>(shared);
  }
  constexpr int kVecs = kSlabs * kVecsPerCell;
  const CellProduct product = shared;
  const CellRun run = *product.runs;
  Stretches stretches = *product.stretches;
  float* out = product.out;
  for (const CellPoint* point = product.points; point != product.points + product.point_count;
       ++point, out += product.out_per_point) {
    fetch_some(stretches);
    const float* const input = product.input + run.input + point->input;
    const float* weights[kSlabs];
    for (int slab = 0; slab < kSlabs; ++slab) {
      weights[slab] =
          product.weights + run.weights + point->weights + slab * product.weights_per_slab;
      asm("" : "+r"(weights[slab]));
    }
    Vec sums[kRows][kVecs];
    TAILFUSE_UNROLL
    for (int k = 0; k < kMostShallowTerms; ++k) {
      if (k > 0 && k == run.depth) break;
      Vec w[kVecs];
      TAILFUSE_UNROLL
      for (int v = 0; v < kVecs; ++v)
        w[v] = Vec::load(weights[v / kVecsPerCell] + Index{k} * kCell +
                         Index{v % kVecsPerCell} * kWidth);
      TAILFUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec x = broadcast(input + Index{r} * kCell + k);
        TAILFUSE_UNROLL
        for (int v = 0; v < kVecs; ++v) {
          if (k == 0) sums[r][v] = x * w[v];
          if (k > 0) accumulate<true>(sums[r][v], x, w[v]);
        }
      }
    }
    TAILFUSE_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      float* to = out + slab * product.out_per_slab;
      asm("" : "+r"(to));
      TAILFUSE_UNROLL
      for (int i = 0; i < kRows * kVecsPerCell; ++i)
        sums[i / kVecsPerCell][slab * kVecsPerCell + i % kVecsPerCell].store(to +
                                                                             Index{i} * kWidth);
    }
  }
  product.stretches->next = stretches.next;
}

template <int kSlabs = kPanelSlabs>
void multiply_cells(const CellProduct& product) {
  if constexpr (kSlabs > 1) {
    if (product.slabs < kSlabs) return multiply_cells<kSlabs - 1>(product);
  }
  if constexpr (kSlabs == kShortTurnSlabs && kWidth == kCell) {
    if (product.split.chunks == 1 && product.split.rows <= kShortTurn && product.run_count == 1 &&
        product.runs->depth <= kMostShallowTerms && !product.accumulates)
      return multiply_shallow<kShortTurn, kSlabs>(product);
  }
  multiply_points<most_cell_rows(kSlabs), kSlabs>(product);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA
