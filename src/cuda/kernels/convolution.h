// The convolution template: 1-3D, forward and transposed. A product's rows are 64 output channels,
// and its columns are positions along one row of the input. The loader converts the input into
// cells of eight channels, so a tap is only an offset into them: there is no im2col.
#pragma once

#include "cuda/kernels/generic.h"
#include "cuda/kernels/pipeline.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// Adds to accumulator set `kSet` the product of packed step `kWeights` and the patch's cells from
// `kCell` on, paired with those `kGap` cells later.
template <int kSet, int kWeights, int kCell, int kGap>
struct Product {};

// The tiles whose first plane and row have the same remainder by a transposed convolution's stride
// take the same taps. Their weights are `kSteps` steps for each chunk, from `kFirstStep` on.
template <Patch kInput, int kFirstStep, int kSteps, class... Products>
struct Phase {
  static constexpr int first_step = kFirstStep, steps = kSteps;
  static constexpr Patch patch = kInput;

  template <Pipeline kPipe>
  static TAILFUSE_INLINE void multiply(Sums<kPipe>& sums, unsigned weights, unsigned input) {
    (step<kPipe>(sums, weights, input, Products{}), ...);
  }

 private:
  template <Pipeline kPipe, int kSet, int kWeights, int kCell, int kGap>
  static TAILFUSE_INLINE void step(Sums<kPipe>& sums, unsigned weights, unsigned input,
                                   Product<kSet, kWeights, kCell, kGap>) {
    constexpr int kParts = kPipe.parts();
    constexpr int kPatchCells = kInput.cells();
    multiply_step<kPipe>(sums.sets[kSet], {weights + kWeights * kParts * 2 * kTileRows, kTileRows},
                         2 * kTileRows, {input + kCell, kGap}, kPatchCells);
  }
};

struct ConvolutionTiling {
  int plane_phases, row_phases;
  int planes, rows, columns;  // Tiles of one phase along each axis.
  int octets;                 // Of input channels, in a chunk.
  int input_bytes;            // Of a stage. Streamed weights follow them.
};

// Packed weights are [block of 64 channels][phase][chunk][step][part][half][channel] cells, and
// then a scale for each channel. A block of threads keeps to one block of channels and one phase.
template <Pipeline kPipe, Convolution kConv, Layout kLayout, ConvolutionTiling kTiling,
          class... Phases>
class ConvolutionLayer {
 public:
  static constexpr int kChannelBlocks = blocks_of(kConv.w.extent.n, kTileRows);
  static constexpr int kJobs = kChannelBlocks * sizeof...(Phases);
  static constexpr int kTiles = kConv.x.extent.n * kTiling.planes * kTiling.rows * kTiling.columns;
  static constexpr int kParts = kPipe.parts();
  static constexpr int kTeamWarps = kPipe.team_warps();
  static constexpr int kMarksPerTile = kPipe.chunks * kTeamWarps;
  static constexpr Long kBlockBytes =
      Long{(Phases::steps + ...)} * kPipe.chunks * kParts * kStepBytes;

  TAILFUSE_INLINE explicit ConvolutionLayer(const Arguments& args)
      : args_(args),
        job_(ptx::block_index() % kJobs),
        first_tile_(ptx::block_index() / kJobs),
        tile_step_(ptx::block_count() / kJobs),
        tiles_((kTiles - first_tile_ + tile_step_ - 1) / tile_step_) {}

  TAILFUSE_INLINE int tiles() const { return tiles_; }

  template <class Action>
  TAILFUSE_INLINE void with_phase(Action action) const {
    dispatch<0, Phases...>(action);
  }

  TAILFUSE_INLINE Place place(int tile, int warp, unsigned staging) const {
    const Position at = position(tile);
    const int phase = job_ / kChannelBlocks;
    return {at.sample,
            job_ % kChannelBlocks * kTileRows + warp % 4 * 16,
            at.d * kTiling.plane_phases + phase / kTiling.row_phases,
            at.h * kTiling.row_phases + phase % kTiling.row_phases,
            at.w,
            staging};
  }

  template <class P>
  TAILFUSE_INLINE void load_resident(P, unsigned to, unsigned barrier) const {
    if constexpr (P::steps > 0) {
      Unit::copy(to, weights<P>(0), kPipe.chunks * chunk_bytes<P>(), barrier,
                 ptx::thread_index() % kWarpgroup, kWarpgroup);
    }
  }

  template <class P, class Wait>
  TAILFUSE_INLINE void fill(P, const Delivery& job, Wait wait_for_stage) const {
    constexpr int kThreads = kTeamWarps * kWarp;
    constexpr int kCells = P::patch.cells();
    // Cells that a thread has in flight: as many as its registers hold, in even batches.
    constexpr int kMostBatch = 8;
    constexpr int kBatch = blocks_of(kCells, kThreads * blocks_of(kCells, kThreads * kMostBatch));
    const Position at = position(job.tile);
    float largest = 0;
    TAILFUSE_ROLLED
    for (int first = 0; first < kCells; first += kBatch * kThreads) {
      float values[kBatch][kOctet];
      TAILFUSE_UNROLL
      for (int i = 0; i < kBatch; ++i)
        fetch<P::patch>(at, job.chunk, first + i * kThreads + job.member, values[i]);
      if (first == 0) {
        wait_for_stage();
        if constexpr (kPipe.resident_bytes == 0 && P::steps > 0) {
          Unit::copy(job.stage + kTiling.input_bytes, weights<P>(job.chunk), chunk_bytes<P>(),
                     job.barrier, job.member, kThreads);
        }
      }
      TAILFUSE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int cell = first + i * kThreads + job.member;
        TAILFUSE_UNROLL
        for (const float x : values[i]) largest = ptx::max_or_nan(largest, ptx::absolute(x));
        convert<kPipe.rounding>(values[i], [&](int part, const Cell& converted) {
          if (cell < kCells)
            ptx::store_shared(job.stage + (part * kCells + cell) * kCellBytes, converted);
        });
      }
    }
    Unit::publish();
    const unsigned mark = ptx::warp_max(magnitude(largest));
    if (lane_index() == 0)
      ptx::store(marks(job.tile) + job.chunk * kTeamWarps + job.member / kWarp, mark);
  }

  template <class P>
  TAILFUSE_INLINE void multiply(P, Sums<kPipe>& sums, unsigned stage, unsigned resident, int chunk,
                                int /*consumer*/) const {
    const unsigned weights = kPipe.resident_bytes > 0 ? resident + chunk * chunk_bytes<P>()
                                                      : stage + kTiling.input_bytes;
    P::template multiply<kPipe>(sums, weights / kCellBytes, stage / kCellBytes);
  }

  template <class Tail>
  TAILFUSE_INLINE void run_tail(int /*tile*/, int /*warp*/, const Place& place,
                                const Sums<kPipe>& sums) const {
    float scale[2] = {1, 1};
    if constexpr (kPipe.rounding != Rounding::none) {
      scale[0] = ptx::load_constant(scales(args_) + place.channel(0));
      scale[1] = ptx::load_constant(scales(args_) + place.channel(1));
    }
    Tail::run(args_, place,
              [&](Slot s) -> Real { return sums.template at<kLayout>(s) * scale[s.c]; });
  }

  TAILFUSE_INLINE bool must_redo_all(int warp) const {
    const int channel = place(0, warp, 0).first_channel + lane_index() % 16;
    return ptx::ballot(!is_finite(ptx::load_constant(scales(args_) + channel))) != 0;
  }

  TAILFUSE_INLINE bool must_redo(int tile, int /*warp*/) const {
    unsigned largest = 0;
    for (int i = 0; i < kMarksPerTile; ++i) largest = most(largest, ptx::load(marks(tile) + i));
    return !is_in_range<kPipe.rounding>(largest);
  }

  TAILFUSE_INLINE void multiply_plainly(const Place& place, Sums<kPipe>& sums) const {
    constexpr int kColumnPhases = kLayout.run / 2;
    TAILFUSE_UNROLL
    for (int set = 0; set < kPipe.sets; ++set) {
      const int row = set / kColumnPhases;
      add_plainly(place, {0, row / kLayout.rows, row % kLayout.rows, set % kColumnPhases},
                  sums.sets[set]);
    }
  }

  // One warp for each channel. `halves` has a tap and an octet for each half of each step, and a
  // negative tap where a step has only one.
  static TAILFUSE_INLINE void pack_weights(const Arguments& args, const int* halves) {
    const int channel = static_cast<int>(grid_thread() / kWarp);
    unsigned largest = 0;
    for (int i = lane_index(); i < kTaps * kConv.w.extent.c; i += kWarp)
      largest = most(largest, magnitude(weight(args, channel, i / kTaps, i % kTaps)));
    const float scale = row_scale<kPipe.rounding>(ptx::warp_max(largest));
    if (lane_index() == 0) ptx::store(scales(args) + channel, scale);
    (pack_phase<Phases>(args, halves, channel, inverse_scale(scale)), ...);
  }

 private:
  using Unit = TensorCore<kPipe.core>;
  static constexpr int kTaps = kConv.d.kernel * kConv.h.kernel * kConv.width.kernel;

  struct Position {
    int sample, d, h, w;
  };

  template <int kNumber, class First, class... Rest, class Action>
  TAILFUSE_INLINE void dispatch(Action action) const {
    // NOLINTNEXTLINE(bugprone-branch-clone): only the first test is made at compile time.
    if constexpr (sizeof...(Rest) == 0) {
      action(First{});
    } else if (job_ / kChannelBlocks == kNumber) {
      action(First{});
    } else {
      dispatch<kNumber + 1, Rest...>(action);
    }
  }

  TAILFUSE_INLINE Position position(int tile) const {
    const unsigned number = first_tile_ + tile * tile_step_;
    const unsigned row = number / kTiling.columns;
    const unsigned plane = row / kTiling.rows;
    return {static_cast<int>(plane / kTiling.planes), static_cast<int>(plane % kTiling.planes),
            static_cast<int>(row % kTiling.rows), static_cast<int>(number % kTiling.columns)};
  }

  TAILFUSE_INLINE unsigned* marks(int tile) const {
    return slot<unsigned>(args_, kMarks) +
           (Long{job_} * kTiles + first_tile_ + tile * tile_step_) * kMarksPerTile;
  }

  static TAILFUSE_INLINE float* scales(const Arguments& args) {
    return slot(args, kPackedWeights) + kChannelBlocks * kBlockBytes / 4;
  }

  template <class P>
  static TAILFUSE_INLINE constexpr int chunk_bytes() {
    return P::steps * kParts * kStepBytes;
  }

  template <class P>
  static TAILFUSE_INLINE char* packed(const Arguments& args, int block, int chunk) {
    return slot<char>(args, kPackedWeights) + block * kBlockBytes +
           (Long{P::first_step} * kPipe.chunks + Long{chunk} * P::steps) * kParts * kStepBytes;
  }

  template <class P>
  TAILFUSE_INLINE const char* weights(int chunk) const {
    return packed<P>(args_, job_ % kChannelBlocks, chunk);
  }

  // How far the input moves while the output moves by `outputs`.
  template <Slide kSlide>
  static TAILFUSE_INLINE constexpr int advance(int outputs) {
    return static_cast<int>(kSlide.transposed ? outputs / kSlide.stride : outputs * kSlide.stride);
  }

  template <Patch kPatch>
  TAILFUSE_INLINE void fetch(const Position& at, int chunk, unsigned cell,
                             float (&values)[kOctet]) const {
    constexpr int kColumnStep = kConv.width.transposed ? 1 : kConv.width.stride;
    constexpr int kColumns = kLayout.columns();
    const unsigned line = cell / kPatch.pitch / kPatch.octets;
    const unsigned row = line / kPatch.phases;
    const unsigned plane = row / kPatch.rows;
    // A negative coordinate wraps around, and so fails the test against its extent.
    const unsigned channel = (chunk * kPatch.octets + cell / kPatch.pitch % kPatch.octets) * kOctet;
    const unsigned d =
        at.d * advance<kConv.d>(kLayout.depth * kTiling.plane_phases) + kPatch.first_plane + plane;
    const unsigned h = at.h * advance<kConv.h>(kLayout.rows * kTiling.row_phases) +
                       kPatch.first_row + row % kPatch.rows;
    const unsigned w = at.w * advance<kConv.width>(kColumns) + kPatch.first_column +
                       cell % kPatch.pitch * kColumnStep + line % kPatch.phases;
    const bool inside =
        plane < kPatch.planes && d < kConv.d.input && h < kConv.h.input && w < kConv.width.input;
    constexpr bool kWholeChunks = kConv.x.extent.c % (kPatch.octets * kOctet) == 0;
    const float* const from = address<kConv.x>(args_, at.sample, channel, d, h, w);
    TAILFUSE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      values[i] = inside && (kWholeChunks || channel + i < kConv.x.extent.c)
                      ? ptx::load_constant(from + i * kConv.x.stride.c)
                      : 0.0f;
    }
  }

  static TAILFUSE_INLINE float weight(const Arguments& args, int channel, int input, int tap) {
    if (channel >= kConv.w.extent.n || input >= kConv.w.extent.c || tap < 0) return 0;
    const int row = tap / kConv.width.kernel;
    return ptx::load_constant(address<kConv.w>(args, channel, input, row / kConv.h.kernel,
                                               row % kConv.h.kernel, tap % kConv.width.kernel));
  }

  template <class P>
  static TAILFUSE_INLINE void pack_phase(const Arguments& args, const int* halves, int channel,
                                         float factor) {
    constexpr int kHalves = most(2 * P::steps, 1);
    for (int i = lane_index(); i < kPipe.chunks * 2 * P::steps; i += kWarp) {
      const int chunk = i / kHalves;
      const int half = i % kHalves;
      const int* const entry = halves + 2 * (2 * P::first_step + half);
      float values[kOctet];
      TAILFUSE_UNROLL
      for (int k = 0; k < kOctet; ++k) {
        const int input = (chunk * kTiling.octets + entry[1]) * kOctet + k;
        values[k] = weight(args, channel, input, entry[0]) * factor;
      }
      Cell* const step = reinterpret_cast<Cell*>(packed<P>(args, channel / kTileRows, chunk)) +
                         half / 2 * kParts * 2 * kTileRows;
      convert<kPipe.rounding>(values, [&](int part, const Cell& cell) {
        ptx::store(step + (2 * part + half % 2) * kTileRows + channel % kTileRows, cell);
      });
    }
  }

  // One accumulator set, which starts at slot `first`.
  TAILFUSE_INLINE void add_plainly(const Place& place, Slot first,
                                   float (&sums)[kPipe.columns / 2]) const {
    constexpr int kColumnPhases = kLayout.run / 2;
    const Coordinates<kLayout> at(place, first);
    TAILFUSE_ROLLED
    for (int tap = 0; tap < kTaps; ++tap) {
      const int row = tap / kConv.width.kernel;
      const Long d = source<kConv.d>(at.d, row / kConv.h.kernel);
      const Long h = source<kConv.h>(at.h, row % kConv.h.kernel);
      const int shift =
          static_cast<int>(tap % kConv.width.kernel * kConv.width.dilation - kConv.width.padding);
      constexpr int kStride = kConv.width.stride;
      if (d < 0 || h < 0 || (kConv.width.transposed && (at.w - shift) % kStride != 0)) continue;
      const int w = kConv.width.transposed ? (at.w - shift) / kStride : at.w * kStride + shift;
      TAILFUSE_ROLLED
      for (int input = 0; input < kConv.w.extent.c; ++input) {
        const float upper = rounded<kPipe.rounding>(weight(args_, place.channel(0), input, tap));
        const float lower = rounded<kPipe.rounding>(weight(args_, place.channel(1), input, tap));
        const float* const from = address<kConv.x>(args_, place.sample, input, d, h, w);
        TAILFUSE_UNROLL
        for (int i = 0; i < kPipe.columns / 4; ++i) {
          const int step = advance<kConv.width>((i / 2 * 8 + i % 2) * kColumnPhases);
          if (static_cast<unsigned>(w + step) >= kConv.width.input) continue;
          const float x =
              rounded<kPipe.rounding>(ptx::load_constant(from + step * kConv.x.stride.w));
          sums[i / 2 * 4 + i % 2] += upper * x;
          sums[i / 2 * 4 + 2 + i % 2] += lower * x;
        }
      }
    }
  }

  const Arguments& args_;
  int job_;
  int first_tile_;
  int tile_step_;
  int tiles_;
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
