// The linear loop. A product's rows are rows of the input, and its columns are features, so a
// group of features lies in four lanes. Both operands are first packed into the very bytes that a
// stage holds, and the loader only copies.
#pragma once

#include "cuda/kernels/operands.h"
#include "cuda/kernels/pipeline.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// A matrix with rows along axes n and c, and the contracted axis along w. Its packed form is
// [block of kRows rows][chunk][part][octet][row] cells, then under rounding a scale for each row.
template <Pipeline kPipe, View kView, int kSlot, int kRows, int kOctets>
struct PackedMatrix {
  static constexpr int kParts = kPipe.parts();
  static constexpr Long kRowCount = kView.extent.n * kView.extent.c;
  static constexpr int kBlocks = blocks_of(kRowCount, kRows);
  static constexpr int kPartCells = kOctets * kRows;
  static constexpr int kChunkBytes = kParts * kPartCells * kCellBytes;
  static constexpr bool kScaled = kPipe.rounding != Rounding::none;

  static TAILFUSE_INLINE char* chunk(const Arguments& args, Long block, Long number) {
    return slot<char>(args, kSlot) + (block * kPipe.chunks + number) * kChunkBytes;
  }
  static TAILFUSE_INLINE float* scales(const Arguments& args) {
    return reinterpret_cast<float*>(chunk(args, kBlocks, 0));
  }
  static TAILFUSE_INLINE float element(const Arguments& args, Long row, Long k) {
    return row < kRowCount && k < kView.extent.w ? ptx::load_constant(locate(args, row, k)) : 0.0f;
  }

  // One warp for each row.
  static TAILFUSE_INLINE void measure(const Arguments& args) {
    const Long row = grid_thread() / kWarp;
    unsigned largest = 0;
    for (Long k = lane_index(); k < kView.extent.w; k += kWarp)
      largest = most(largest, magnitude(element(args, row, k)));
    const float scale = row_scale<kPipe.rounding>(ptx::warp_max(largest));
    if (lane_index() == 0) ptx::store(scales(args) + row, scale);
  }

  // A warp takes four octets of eight rows, so it reads and writes runs of 128 bytes.
  static TAILFUSE_INLINE void pack(const Arguments& args) {
    constexpr Long kRowOctets = Long{kPipe.chunks} * kOctets;
    for (Long i = grid_thread(); i < kRowOctets * kBlocks * kRows; i += grid_threads()) {
      const Long row = i / 8 / kRowOctets * 8 + i % 8;
      const Long octet = i / 8 % kRowOctets;
      float values[kOctet];
      fetch(args, row, octet * kOctet, values);
      if constexpr (kScaled) {
        // A row without a scale becomes NaN, which marks every tile that it reaches.
        const float scale = ptx::load_constant(scales(args) + row);
        TAILFUSE_UNROLL
        for (float& x : values) x *= is_finite(scale) ? inverse_scale(scale) : scale;
      }
      Cell* const cells = reinterpret_cast<Cell*>(chunk(args, row / kRows, octet / kOctets));
      convert<kPipe.rounding>(values, [&](int part, const Cell& cell) {
        ptx::store(cells + (part * kOctets + octet % kOctets) * kRows + row % kRows, cell);
      });
    }
  }

 private:
  static TAILFUSE_INLINE const float* locate(const Arguments& args, Long row, Long k) {
    if constexpr (kView.extent.n == 1) return address<kView>(args, 0, row, 0, 0, k);
    return address<kView>(args, row / kView.extent.c, row % kView.extent.c, 0, 0, k);
  }

  static TAILFUSE_INLINE void fetch(const Arguments& args, Long row, Long first,
                                    float (&values)[kOctet]) {
    const float* const from = locate(args, row, first);
    if (kView.stride.w == 1 && row < kRowCount && first + kOctet <= kView.extent.w &&
        reinterpret_cast<unsigned long long>(from) % 16 == 0) {
      ptx::load_constant_four(from, values);
      ptx::load_constant_four(from + 4, values + 4);
    } else {
      TAILFUSE_UNROLL
      for (int k = 0; k < kOctet; ++k) values[k] = element(args, row, first + k);
    }
  }
};

template <Pipeline kPipe, View kX, View kW, Layout kLayout, int kOctets>
class LinearLayer {
 public:
  static constexpr int kRows = kPipe.consumers * kTileRows;
  using Input = PackedMatrix<kPipe, kX, kPackedInput, kRows, kOctets>;
  using Weights = PackedMatrix<kPipe, kW, kPackedWeights, kPipe.columns, kOctets>;

  TAILFUSE_INLINE explicit LinearLayer(const Arguments& args) : args_(args) {}

  TAILFUSE_INLINE int tiles() const {
    return (Input::kBlocks * Weights::kBlocks - ptx::block_index() + ptx::block_count() - 1) /
           ptx::block_count();
  }

  template <class Action>
  TAILFUSE_INLINE void with_phase(Action action) const {
    action(0);
  }

  TAILFUSE_INLINE Place place(int tile, int warp, unsigned staging) const {
    return {0, row_block(tile) * kRows + warp * 16, 0, 0, column_block(tile), staging};
  }

  template <class Wait>
  TAILFUSE_INLINE void fill(int /*phase*/, const Delivery& job, Wait wait_for_stage) const {
    using Unit = TensorCore<kPipe.core>;
    constexpr int kThreads = kPipe.team_warps() * kWarp;
    wait_for_stage();
    Unit::copy(job.stage, Input::chunk(args_, row_block(job.tile), job.chunk), Input::kChunkBytes,
               job.barrier, job.member, kThreads);
    Unit::copy(job.stage + Input::kChunkBytes,
               Weights::chunk(args_, column_block(job.tile), job.chunk), Weights::kChunkBytes,
               job.barrier, job.member, kThreads);
  }

  TAILFUSE_INLINE void multiply(int /*phase*/, Sums<kPipe>& sums, unsigned stage,
                                unsigned /*resident*/, int /*chunk*/, int consumer) const {
    const Operand a = Operand{stage / kCellBytes, kRows}.moved(consumer * kTileRows);
    const Operand b{(stage + Input::kChunkBytes) / kCellBytes,
                    static_cast<unsigned>(kPipe.columns)};
    TAILFUSE_UNROLL
    for (int octet = 0; octet < kOctets; octet += 2) {
      multiply_step<kPipe>(sums.sets[0], a.moved(octet * a.gap), Input::kPartCells,
                           b.moved(octet * b.gap), Weights::kPartCells);
    }
  }

  // An operand that tensor cores cannot take leaves a sum that is not finite.
  template <class Tail>
  TAILFUSE_INLINE void run_tail(int tile, int warp, const Place& place, Sums<kPipe>& sums) const {
    float largest = 0;
    sums.for_each([&](float& sum, int i) {
      if constexpr (Input::kScaled) {
        const int column = place.w * kPipe.columns + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        sum *= ptx::load_constant(Input::scales(args_) + place.channel(i / 2 % 2)) *
               ptx::load_constant(Weights::scales(args_) + column);
      }
      largest = ptx::max_or_nan(largest, ptx::absolute(sum));
    });
    const unsigned spoilt = ptx::ballot(!is_finite(largest));
    if (lane_index() == 0) ptx::store(mark(tile, warp), spoilt);
    run_tail_in_pieces<kPipe, kLayout, Tail>(args_, place, sums);
  }

  TAILFUSE_INLINE bool must_redo_all(int /*warp*/) const { return false; }
  TAILFUSE_INLINE bool must_redo(int tile, int warp) const {
    return ptx::load(mark(tile, warp)) != 0;
  }

  TAILFUSE_INLINE void multiply_plainly(const Place& place, Sums<kPipe>& sums) const {
    const int first = place.w * kPipe.columns + lane_index() % 4 * 2;
    TAILFUSE_ROLLED
    for (int k = 0; k < kX.extent.w; ++k) {
      const float upper = rounded<kPipe.rounding>(Input::element(args_, place.channel(0), k));
      const float lower = rounded<kPipe.rounding>(Input::element(args_, place.channel(1), k));
      const float* const from = address<kW>(args_, 0, first, 0, 0, k);
      TAILFUSE_UNROLL
      for (int i = 0; i < kPipe.columns / 4; ++i) {
        const int step = i / 2 * 8 + i % 2;
        if (kW.extent.c % kPipe.columns != 0 && first + step >= kW.extent.c) continue;
        const float w = rounded<kPipe.rounding>(ptx::load_constant(from + step * kW.stride.c));
        sums.sets[0][i / 2 * 4 + i % 2] += upper * w;
        sums.sets[0][i / 2 * 4 + 2 + i % 2] += lower * w;
      }
    }
  }

 private:
  // Blocks that run together take the same weights, which so come from memory once.
  static TAILFUSE_INLINE int number(int tile) {
    return ptx::block_index() + tile * ptx::block_count();
  }
  static TAILFUSE_INLINE int row_block(int tile) { return number(tile) % Input::kBlocks; }
  static TAILFUSE_INLINE int column_block(int tile) { return number(tile) / Input::kBlocks; }

  TAILFUSE_INLINE unsigned* mark(int tile, int warp) const {
    return slot<unsigned>(args_, kMarks) + Long{number(tile)} * 4 * kPipe.consumers + warp;
  }

  const Arguments& args_;
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
