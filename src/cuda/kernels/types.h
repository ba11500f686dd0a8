// Plain types that the host and the kernels share. Device code includes no standard header, as
// NVRTC has none.
#pragma once

namespace tailfuse::cuda {

using Long = long long;

inline constexpr int kWarp = 32;
inline constexpr int kWarpgroup = 128;
inline constexpr int kPlainBlock = 256;  // Threads in a block of a kernel that has no pipeline.
inline constexpr int kMostSlots = 64;

// The one parameter of every kernel.
struct Arguments {
  const int* gate;  // If it points to a 0, the kernel does nothing.
  void* slots[kMostSlots];
};

// Slots of a tensor-core stage that hold no tensor of the graph.
enum Scratch : unsigned char {
  kPackedWeights,
  kPackedInput,
  kMarks,        // What the fast kernel leaves for the one that redoes tiles.
  kRunningSums,  // Where accumulators are flushed to.
  kScratchSlots
};

// How a float32 operand is cut to TF32's 11 significant bits. With `none` it is not, and tensor
// cores take it as the sum of two bfloat16 numbers.
enum class Rounding : unsigned char { none, even, away, truncate };

enum class Core : unsigned char { generic, mma, wgmma };

// Eight 16-bit operands, adjacent along the contracted axis: a row of a tensor core's 8 x 8 block.
struct alignas(16) Cell {
  unsigned pairs[4];
};
inline constexpr int kCellBytes = 16;
inline constexpr int kOctet = 8;

// One product takes 64 rows and two cells of each.
inline constexpr int kTileRows = 64;
inline constexpr int kStepBytes = 2 * kTileRows * kCellBytes;

// Each warp turns its results around in 8 rows of shared memory.
inline constexpr int kStagedColumns = 64;
inline constexpr int kStagingBytes = 8 * (kStagedColumns + 16) * 4;
inline constexpr int kBarrierBytes = 256;
inline constexpr int kMostStages = 8;
inline constexpr int kEntryRegisters =
    168;  // Of each thread, when three warpgroups share them all.

// The shape of a tensor-core kernel. Shared memory holds the barriers, the consumers' staging
// rows, any resident weights, and the ring of stages, in that order.
struct Pipeline {
  Core core;
  Rounding rounding;
  int consumers;   // Warpgroups that multiply and run the tail. One more loads.
  bool alternate;  // Consumers take tiles in turn, or else share each one.
  int stages;
  int stage_bytes;
  int resident_bytes;
  int chunks;            // Stages' worth of the contracted axis.
  int chunks_per_flush;  // Tensor cores truncate their sums, so long ones are added up outside.
  int sets;              // Accumulators of 64 rows by `columns`.
  int columns;

  constexpr int parts() const { return rounding == Rounding::none ? 2 : 1; }
  constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
  // The loader's warps form teams, and each stage of the ring is always filled by the same one.
  constexpr int teams() const { return stages % 4 == 0 ? 4 : stages % 2 == 0 ? 2 : 1; }
  constexpr int team_warps() const { return 4 / teams(); }
  // Whether the loader hands registers to the consumers.
  constexpr bool moves_registers() const { return core == Core::wgmma && consumers == 2; }
  // Once it has. Only a convolution's loader, whose consumers alternate, holds any data.
  constexpr int loader_registers() const { return alternate ? 120 : 40; }
  constexpr int consumer_registers() const {
    return (3 * kEntryRegisters - loader_registers()) / 2;
  }
  constexpr int resident_offset() const { return kBarrierBytes + 4 * consumers * kStagingBytes; }
  constexpr int ring_offset() const { return resident_offset() + resident_bytes; }
  constexpr int shared_bytes() const { return ring_offset() + stages * stage_bytes; }
};

// Sample, channel, depth, height and width. A linear layer's rows are its channels here, and its
// features the width.
struct Axes {
  Long n, c, d, h, w;

  bool operator==(const Axes&) const = default;
};

struct View {
  int slot;
  Axes extent;
  Axes stride;
};

// One spatial axis of a convolution or a pool.
struct Slide {
  bool transposed;
  Long input, output, kernel, stride, padding, dilation;

  // The input index that `tap` joins to output index `out`, or -1.
  constexpr Long source(Long out, Long tap) const {
    Long index = out * stride - padding + tap * dilation;
    if (transposed) {
      index = out + padding - tap * dilation;
      if (index % stride != 0) return -1;
      index /= stride;
    }
    return index >= 0 && index < input ? index : -1;
  }
};

// `w` is [output channel, input channel of its group, taps...], however it lies in memory.
struct Convolution {
  View x, w;
  Slide d, h, width;
  Long w_group_stride;
};

// How the four lanes that hold one channel share a tile. A row is `groups` groups of columns, and
// each lane has `run` adjacent columns of each group. After a wide pool, `copies` lanes hold the
// same ones.
struct Layout {
  int depth, rows, groups, run, copies;
  Axes extent;

  constexpr int slots() const { return groups * run; }
  constexpr int group_columns() const { return 4 / copies * run; }
  constexpr int columns() const { return groups * group_columns(); }
  bool operator==(const Layout&) const = default;
};

// The input that a tile reads, as [plane][row][column phase][octet of channels][column] cells.
// A strided convolution reads every stride-th column, so each phase of them gets its own line.
struct Patch {
  int first_plane, first_row, first_column;  // Relative to the tile's own place in the input.
  int planes, rows, phases, octets, pitch;

  constexpr int cells() const { return planes * rows * phases * octets * pitch; }
};

}  // namespace tailfuse::cuda
