// Strassen's products for one block, with the paired micro-kernel. Sums of w are its rows, and sums
// of x its columns.
//
// A product first sums all of its x. A stripe of w's rows then goes through the whole depth, so
// that its sums stay in L2 while x streams past. With each panel of x, a few rows of the stripe's
// next pass are prefetched at the last moment, and summed at once: rows that lie a power of two
// apart would not last longer in the cache.
#pragma once

#include "cpu/contraction/contractor.h"
#include "cpu/contraction/paired/inside.h"
#include "cpu/contraction/streamed/result.h"

namespace tailfuse::cpu::streamed {

// Whole squares, and whole chunks of the micro-kernel.
inline constexpr Index kStripeRows = 240;

class PairedProducts final : public BlockProducts {
 public:
  PairedProducts(const Kernels& kernels, int levels, BlockOperand& x, BlockOperand& w);

  void multiply(BlockResult& y) override;

 private:
  using Sum = BlockOperand::Sum;

  // One stripe of one product, over one pass. After the last comes one without a product.
  struct Turn {
    const StrassenProduct* product = nullptr;
    Range stripe{};
    Index pass = 0;
  };

  // The sums of w for a turn, as far as they are made.
  struct Rows {
    Sum all;
    Sum unmeasured;
    Range stripe;
    Index depth;
    RowSplit split;
    float* cells;
    Index chunks_done = 0;

    // Of w's part.
    Index start_of(Index chunk) const { return stripe.begin + first_row(split, chunk); }
  };

  Range depth_of(Index pass) const;
  Turn after(const Turn& turn) const;
  void run(const Turn& turn, const Turn& next, BlockResult& y);
  void multiply_chunks(const Turn& turn, Range slabs, Range chunks,
                       const paired::FetchList& fetches) const;

  Index slab_floats() const { return paired::kSlabHead + step_ * kCell; }
  float* x_slab(Index slab, Index pass) const;
  void sum_x(const StrassenProduct& product);

  Index chunk_floats() const;
  paired::CellRows<float> chunk_in(float* cells, Index chunk) const;
  Rows rows_for(const Turn& turn, float* cells) const;
  void sum_w(Rows& rows, Index chunks);

  const Kernels& kernels_;
  const paired::OwnKernels& pairs_;
  const std::vector<StrassenProduct>& products_;
  BlockOperand& x_;
  BlockOperand& w_;
  Index passes_;
  Index step_;  // The depth of all passes but the last.
  Index chunk_rows_ = paired::chunk_rows(kernels_.accumulators);
  paired::FetchList early_{kernels_.vector_width};  // Of x and y.
  paired::FetchList late_{kernels_.vector_width};   // Of w.
  Scratch work_;
  float* staged_ = nullptr;  // Up to 16 rows of sums, as they are.
  float* w_cells_ = nullptr;
  float* next_w_cells_ = nullptr;
  float* sums_ = nullptr;     // [slab of x's rows][row of the stripe][16]
  float* x_cells_ = nullptr;  // [pass][slab]
};

}  // namespace tailfuse::cpu::streamed
