// The linear loop. A product's rows are rows of the input, and its columns are features, so a
// group of features lies in four lanes.
#pragma once

#include "cuda/kernels/generic.h"
#include "cuda/kernels/matrix.h"
#include "cuda/kernels/pipeline.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// An operand passes through the loader's registers, unless an earlier launch packs it. Those that
// need a scale for each row are always packed.
template <Pipeline kPipe, View kX, View kW, Layout kLayout, int kOctets, bool kPacksInput,
          bool kPacksWeights>
class LinearLayer {
 public:
  static constexpr int kRows = kPipe.consumers * kTileRows;
  static constexpr bool kLabels = false, kUnrolls = false;
  using Input = Matrix<kPipe, kX, kPackedInput, kPacksInput, kRows, kOctets>;
  using Weights = Matrix<kPipe, kW, kPackedWeights, kPacksWeights, kPipe.columns, kOctets>;

  TAILFUSE_INLINE explicit LinearLayer(const Arguments& args) : args_(args) {}

  static TAILFUSE_INLINE bool has(int tile) {
    return number(tile) < Input::kBlocks * Weights::kBlocks;
  }

  template <class Action>
  TAILFUSE_INLINE void with_phase(Action action) const {
    action(0);
  }

  static TAILFUSE_INLINE bool starts(int /*phase*/, int /*set*/) { return true; }

  TAILFUSE_INLINE Place place(int tile, int warp, unsigned staging) const {
    return {0, row_block(tile) * kRows + warp * 16, 0, 0, column_block(tile), staging};
  }

  // Nothing stays in shared memory, but NVRTC before 12.2 looks this up even in a discarded branch.
  TAILFUSE_INLINE void load_resident(int /*phase*/, unsigned /*to*/, unsigned /*barrier*/) const {}

  template <class Wait>
  TAILFUSE_INLINE void fill(int /*phase*/, const Delivery& job, Wait wait_for_stage) const {
    const typename Weights::Share weights(args_, column_block(job.tile), job);
    const typename Input::Share input(args_, row_block(job.tile), job);
    // Blocks that share weights would all wait for the same lines to come from memory.
    if constexpr (kBand >= 4 && kPipe.split) weights.prefetch();
    wait_for_stage();
    weights.deliver(job.stage + Input::kChunkBytes);
    input.deliver(job.stage);
    if constexpr (kPipe.converts) TensorCore<kPipe.core>::publish();
  }

  TAILFUSE_INLINE void multiply(int /*phase*/, Sums<kPipe>& sums, unsigned stage,
                                unsigned /*resident*/, int /*chunk*/, int consumer,
                                bool /*adds*/) const {
    const Operand a = Operand{stage, Input::kPitch}.moved(consumer * kTileRows);
    const Operand b{stage + Input::kChunkBytes / kPacketBytes, Weights::kPitch};
    TAILFUSE_UNROLL
    for (int octet = 0; octet < kOctets; octet += 2) {
      multiply_step<kPipe>(sums.sets[0], a.moved(octet * a.gap), Input::kPartPackets,
                           b.moved(octet * b.gap), Weights::kPartPackets, true);
    }
  }

  template <class Tail>
  TAILFUSE_INLINE auto finisher(int /*warp*/) const {
    return [this](int /*tile*/, const Place& place, Sums<kPipe>& sums, bool /*labelled*/) {
      // Native operands give the Inf and NaN that they should.
      const bool repairs = !kPipe.is_native() && !sums.are_finite();
      if (repairs) {
        ptx::rarely<Rare::recomputed>();
        const auto row = [&](int i) { return place.channel(i / 2 % 2); };
        const auto feature = [&](int i) {
          return place.w * kPipe.columns + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        };
        sums.repair([&](float sum, int i) {
          sum *= scale_of(row(i), feature(i));
          return is_finite(sum) ? sum : plain_sum(row(i), feature(i));
        });
      }
      run_in_pieces<Tail>(place, sums, repairs);
    };
  }

 private:
  // Tiles go down a band of rows before they go across. Those that run together so share both
  // operands, which come from memory once for all of them.
  static constexpr unsigned kBand = least(Input::kBlocks, 16);
  static constexpr unsigned kBandTiles = kBand * Weights::kBlocks;

  static TAILFUSE_INLINE unsigned number(int tile) {
    return ptx::block_index() + tile * ptx::block_count();
  }
  static TAILFUSE_INLINE int row_block(int tile) {
    const unsigned first = number(tile) / kBandTiles * kBand;
    return first + number(tile) % kBandTiles -
           column_block(tile) * least(kBand, Input::kBlocks - first);
  }
  static TAILFUSE_INLINE int column_block(int tile) {
    constexpr unsigned kLastBand = (Input::kBlocks - 1) % kBand + 1;
    const unsigned within = number(tile) % kBandTiles;
    return number(tile) / kBandTiles < Input::kBlocks / kBand ? within / kBand : within / kLastBand;
  }

  // For the feature that comes `later` than `first`.
  TAILFUSE_INLINE float scale_of(int row, int first, int later = 0) const {
    if constexpr (!kPipe.scales()) return 1;
    return ptx::load_constant(Input::scales(args_) + row) *
           ptx::load_constant(ptx::opaque(Weights::scales(args_) + first) + later);
  }

  TAILFUSE_INLINE float plain_sum(int row, int feature) const {
    if (row >= Input::kRowCount || feature >= Weights::kRowCount) return 0;
    return static_cast<float>(dot<kPipe.rounding, true>(Input::locate(args_, row, 0), kX.stride.w,
                                                        Weights::locate(args_, feature, 0),
                                                        kW.stride.w, kX.extent.w));
  }

  // A wide tile may be several of the tail's, side by side. The loop over them stays rolled, or the
  // compiler would interleave them all and run out of registers, so each moves down in its turn.
  template <class Tail>
  TAILFUSE_INLINE void run_in_pieces(Place place, Sums<kPipe>& sums, bool is_scaled) const {
    constexpr int kPieceRegisters = 4 * kLayout.groups;
    constexpr int kPieces = Sums<kPipe>::kRegisters / kPieceRegisters;
    place.w *= kPieces;
    TAILFUSE_ROLLED
    for (int piece = 0; piece < kPieces; ++piece, ++place.w) {
      Tail::run(args_, place, [&](Slot s) -> Real {
        const Coordinates<kLayout> at(place, s);
        const float scale = scale_of(at.c, at.w - at.columns_to(s.x), at.columns_to(s.x));
        return sums.template at<kLayout>(s) * (is_scaled ? 1 : scale);
      });
      TAILFUSE_UNROLL
      for (int i = 0; i < (kPieces - 1) * kPieceRegisters; ++i)
        sums.sets[0][i] = sums.sets[0][i + kPieceRegisters];
    }
  }

  const Arguments& args_;
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
