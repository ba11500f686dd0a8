// The convolution template: 1-3D, forward and transposed. A product's rows are 64 output channels,
// and its columns are positions along the rows of the input. The loader converts the input into
// packets of eight channels, so a tap is only an offset into them: there is no im2col.
#pragma once

#include "cuda/kernels/filters.h"
#include "cuda/kernels/generic.h"
#include "cuda/kernels/patch.h"
#include "cuda/kernels/pipeline.h"
#include "cuda/kernels/tile_queue.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// For accumulator set `kSet`: the product of packed step `kWeights` and the patch's packets from
// `kPacket` on, paired with those `kGap` packets later. `kFirst` marks the first that the set gets.
template <int kSet, int kWeights, int kPacket, int kGap, bool kFirst>
struct Product {
  static constexpr int set = kSet;
};

// The tiles whose first plane and row have the same remainder by a transposed convolution's stride
// take the same taps. Their weights are `kSteps` steps for each chunk, from `kFirstStep` on.
// `kWork` is the time of one such tile, relative to those of the other phases.
template <Patch kInput, int kFirstStep, int kSteps, int kWork, class... Products>
struct Phase {
  static constexpr int first_step = kFirstStep, steps = kSteps, work = kWork;
  static constexpr int products = sizeof...(Products);
  static constexpr Patch patch = kInput;

  static TAILFUSE_INLINE bool starts([[maybe_unused]] int set) {
    return ((Products::set == set) || ...);
  }

  template <Pipeline kPipe>
  static TAILFUSE_INLINE void multiply(Sums<kPipe>& sums, unsigned weights, unsigned input,
                                       [[maybe_unused]] bool adds) {
    (step<kPipe>(sums, weights, input, adds, Products{}), ...);
  }

 private:
  template <Pipeline kPipe, int kSet, int kWeights, int kPacket, int kGap, bool kFirst>
  static TAILFUSE_INLINE void step(Sums<kPipe>& sums, unsigned weights, unsigned input, bool adds,
                                   Product<kSet, kWeights, kPacket, kGap, kFirst>) {
    constexpr int kParts = kPipe.parts();
    constexpr int kPatchPackets = kInput.packets();
    multiply_step<kPipe>(sums.sets[kSet], {weights + kWeights * kParts * 2 * kTileRows, kTileRows},
                         2 * kTileRows, {input + kPacket, kGap}, kPatchPackets, adds || !kFirst);
  }
};

struct ConvolutionTiling {
  int plane_phases, row_phases;
  int samples, planes, rows, columns;  // Tiles of one phase along each axis.
  int octets;                          // Of input channels, in a chunk.
  int input_bytes;                     // Of a stage. Streamed weights follow them.
  bool draws;                          // See TileQueue.
};

// A block keeps to one block of channels and one phase.
template <Pipeline kPipe, Convolution kConv, Layout kLayout, ConvolutionTiling kTiling,
          class... Phases>
class ConvolutionLayer {
 public:
  using Filters = PackedFilters<kPipe, kConv, kTiling.octets, Phases...>;
  static constexpr bool kLabels = !kPipe.is_native();
  static constexpr bool kUnrolls =
      kPipe.core == Core::wgmma && kPipe.chunks <= least(kPipe.chunks_per_flush, 4) &&
      (kPipe.chunks == 1 || (Phases::products + ...) * kPipe.chunks * kPipe.parts() <= 128);

  TAILFUSE_INLINE explicit ConvolutionLayer(const Arguments& args)
      : args_(args), channel_block_(ptx::block_index() % Filters::kBlocks) {
    const int block = ptx::block_index() / Filters::kBlocks;
    const int blocks = ptx::block_count() / Filters::kBlocks;
    constexpr int kWork[] = {Phases::work...};
    constexpr int kWhole = (Phases::work + ...);
    int before = 0;
    TAILFUSE_UNROLL
    for (int phase = 0; phase < kPhases; before += kWork[phase++]) {
      const int first = first_block(blocks, phase, kPhases, before, kWhole);
      if (block < first) continue;
      phase_ = phase;
      queue_ = {channel_block_ * kPhases + phase, block - first,
                first_block(blocks, phase + 1, kPhases, before + kWork[phase], kWhole) - first};
    }
  }

  TAILFUSE_INLINE bool has(int tile) const { return queue_.number(tile) < kTiles; }

  template <class Action>
  TAILFUSE_INLINE void with_phase(Action action) const {
    dispatch<0, Phases...>(action);
  }

  template <class P>
  static TAILFUSE_INLINE bool starts(P, int set) {
    return P::starts(set);
  }

  TAILFUSE_INLINE Place place(int tile, int warp, unsigned staging) const {
    const TilePosition at = position(tile);
    const int phase = kPhases > 1 ? phase_ : 0;
    return {at.band.sample,
            channel_block_ * kTileRows + warp % 4 * 16,
            at.band.d * kTiling.plane_phases + phase / kTiling.row_phases,
            at.band.h * kTiling.row_phases + phase % kTiling.row_phases,
            at.w,
            staging};
  }

  template <class P>
  TAILFUSE_INLINE void load_resident(P, unsigned to, unsigned barrier) const {
    if constexpr (P::steps > 0) {
      Unit::copy(to, weights<P>(0), kPipe.chunks * Filters::template kChunkBytes<P>, barrier,
                 ptx::thread_index() % kWarpgroup, kWarpgroup);
    }
  }

  template <class P, class Wait>
  TAILFUSE_INLINE void fill(P, const Delivery& job, Wait wait_for_stage) const {
    const PatchLoader<kPipe, kConv, kLayout, P::patch, kTiling.columns,
                      kLayout.depth * kTiling.plane_phases, kLayout.rows * kTiling.row_phases>
        loader(args_, position(job.tile), job.chunk, job.stage);
    const float label = loader.fill([&] {
      wait_for_stage();
      if constexpr (kPipe.resident_bytes == 0 && P::steps > 0) {
        Unit::copy(job.stage + kTiling.input_bytes, weights<P>(job.chunk),
                   Filters::template kChunkBytes<P>, job.barrier, job.member, kWarp);
      }
    });
    if (job.first_lap) loader.clear_margins();
    if (kLabels && job.member == 0) ptx::store_shared<1>(job.label, {label});
    Unit::publish();
  }

  template <class P>
  TAILFUSE_INLINE void multiply(P, Sums<kPipe>& sums, unsigned stage, unsigned resident, int chunk,
                                int /*consumer*/, bool adds) const {
    const unsigned weights =
        kPipe.resident_bytes > 0
            ? resident + chunk * (Filters::template kChunkBytes<P> / kPacketBytes)
            : stage + kTiling.input_bytes / kPacketBytes;
    P::template multiply<kPipe>(sums, weights, stage, adds);
  }

  template <class Tail>
  TAILFUSE_INLINE auto finisher(int warp) const {
    const Place any = place(0, warp, 0);
    const PerChannel scale(
        [&](Slot s) { return ptx::load_constant(Filters::scales(args_) + any.channel(s.c)); });
    const PerChannel shift = Tail::shift(args_, any);
    const unsigned spoilt = ptx::ballot(!is_finite((scale.values[0] + scale.values[1]).value));
    return [this, scale, shift, spoilt](int tile, const Place& place, Sums<kPipe>& sums,
                                        bool labelled) {
      const auto raw = [&](Slot s) -> Real { return sums.template at<kLayout>(s); };
      Scaled<decltype(raw)> product{raw, scale, shift};
      if (labelled || spoilt != 0) {
        ptx::rarely<Rare::scaled>();
        if (spoilt != 0 || !sums.are_finite()) {
          recompute(place, sums, scale, shift);
          product.scale = PerChannel([](Slot) { return 1.0f; });
          product.shift = PerChannel([](Slot) { return 0.0f; });
        }
      }
      queue_.draw_during(args_, tile,
                         [&]() TAILFUSE_INLINE_LAMBDA { Tail::run(args_, place, product); });
    };
  }

 private:
  using Unit = TensorCore<kPipe.core>;
  static constexpr int kPhases = sizeof...(Phases);
  static constexpr int kTiles = kTiling.samples * kTiling.planes * kTiling.rows * kTiling.columns;

  template <int kNumber, class First, class... Rest, class Action>
  TAILFUSE_INLINE void dispatch(Action action) const {
    // NOLINTNEXTLINE(bugprone-branch-clone): only the first test is made at compile time.
    if constexpr (sizeof...(Rest) == 0) {
      action(First{});
    } else if (phase_ == kNumber) {
      action(First{});
    } else {
      dispatch<kNumber + 1, Rest...>(action);
    }
  }

  TAILFUSE_INLINE TilePosition position(unsigned tile) const {
    const unsigned number = queue_.number(tile);
    return {band_at<kTiling.planes, kTiling.rows>(number / kTiling.columns),
            static_cast<int>(number % kTiling.columns)};
  }

  template <class P>
  TAILFUSE_INLINE const char* weights(int chunk) const {
    return Filters::template chunk<P>(args_, channel_block_, chunk);
  }

  // Leaves the sums scaled and shifted, so that what is infinite meets in the order of the graph.
  TAILFUSE_INLINE void recompute(const Place& place, Sums<kPipe>& sums, const PerChannel& scale,
                                 const PerChannel& shift) const {
    ptx::rarely<Rare::recomputed>();
    sums.repair([&](float sum, int number) {
      const Slot s = Sums<kPipe>::template slot_of<kLayout>(number);
      const auto own = [&](const PerChannel& both) {
        return select(s.c == 0, both.values[0], both.values[1]);
      };
      const Coordinates<kLayout> at(place, s);
      Real exact = sum * own(scale);
      if (!is_finite(exact.value) && at.is_inside() && at.c < kLayout.extent.c)
        exact =
            convolve<kConv, kPipe.rounding, true>(args_, Point<5>{{at.n, at.c, at.d, at.h, at.w}});
      return (exact + own(shift)).value;
    });
  }

  const Arguments& args_;
  int channel_block_;
  int phase_ = 0;
  TileQueue<kPipe, kTiling.draws> queue_;
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
