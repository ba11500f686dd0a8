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

// Where a kernel tells the host of an index that is out of range, or of a division by 0.
struct Rejection {
  Long is_set;
  Long value;
};

// Slots of a tensor-core stage that hold no tensor of the graph.
enum Scratch : unsigned char {
  kPackedWeights,
  kPackedInput,
  kRunningSums,  // Where accumulators are flushed to.
  kTickets,      // The counters of a TileQueue.
  kScratchSlots
};

// How an operand is cut to TF32's 11 significant bits, or to the nearest value of a type of 16
// bits. With `none` it is not.
enum class Rounding : unsigned char { none, even, away, truncate, bfloat16, float16 };

// How a floating tensor lies in memory. The last two are float32 that is rounded as it is read.
enum class Format : unsigned char { float32, bfloat16, float16, cast_to_bfloat16, cast_to_float16 };

constexpr int bytes_of(Format format) {
  return format == Format::bfloat16 || format == Format::float16 ? 2 : 4;
}

enum class Core : unsigned char { generic, mma, wgmma };

// Why a kernel leaves its usual path.
enum class Rare : unsigned char {
  scaled,      // Operands do not fit 16 bits as they are.
  recomputed,  // Sums met Inf or NaN, and are taken again in plain float32.
  first_lap,   // A stage is filled for the first time.
};

// Eight 16-bit operands, adjacent along the contracted axis: a row of a tensor core's 8 x 8 block.
struct alignas(16) Packet {
  unsigned pairs[4];
};
inline constexpr int kPacketBytes = 16;
inline constexpr int kOctet = 8;

// One product takes 64 rows and two packets of each.
inline constexpr int kTileRows = 64;
inline constexpr int kStepBytes = 2 * kTileRows * kPacketBytes;

inline constexpr int kSectorBytes = 32;  // That the L2 cache takes or gives together.
inline constexpr int kBarrierBytes = 384;
inline constexpr int kMostStages = 8;
inline constexpr int kMostTickets = 16;  // That a block holds.
// A convolution's loader has this many packets of each lane in flight, and keeps the offsets of
// this many loads of each lane in registers.
inline constexpr int kBatchPackets = 8;
inline constexpr int kKeptOffsets = 12;
// Of each thread, when three warpgroups share them all.
inline constexpr int kEntryRegisters = 168;

// The shape of a tensor-core kernel. Shared memory holds the barriers, the consumers' staging
// rows, any resident weights, and the ring of stages, in that order.
struct Pipeline {
  Core core;
  Rounding rounding;
  bool split;      // An operand is the sum of two bfloat16 numbers, or else one number.
  bool converts;   // The loader takes operands through its registers, or else only starts copies.
  int consumers;   // Warpgroups that multiply and run the tail. One more loads.
  bool alternate;  // Consumers take tiles in turn, or else share each one.
  int teams;       // Of the loader. Each stage of the ring is always filled by the same one.
  int team_warps;
  int staging_bytes;  // In which one warp turns its results around.
  int stages;
  int stage_bytes;
  int resident_bytes;
  int chunks;            // Stages' worth of the contracted axis.
  int chunks_per_flush;  // Tensor cores truncate their sums, so long ones are added up outside.
  int sets;              // Accumulators of 64 rows by `columns`.
  int columns;

  // Whether operands have the tensor cores' own type, and so need neither a split nor a scale.
  constexpr bool is_native() const { return rounding >= Rounding::bfloat16; }
  // Whether float16 stands in for TF32.
  constexpr bool scales() const { return !split && !is_native(); }
  constexpr bool takes_bfloat() const { return split || rounding == Rounding::bfloat16; }
  constexpr int parts() const { return split ? 2 : 1; }
  constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
  // Whether the loader hands registers to the consumers.
  constexpr bool moves_registers() const { return core == Core::wgmma && consumers == 2; }
  constexpr int loader_registers() const { return converts ? 120 : 40; }
  constexpr int consumer_registers() const {
    return (3 * kEntryRegisters - loader_registers()) / 2;
  }
  constexpr int resident_offset() const { return kBarrierBytes + 4 * consumers * staging_bytes; }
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
  bool aligned = false;  // It starts at a multiple of 16 bytes.
  Format format = Format::float32;

  // These two count elements.
  constexpr int sector() const { return kSectorBytes / bytes_of(format); }
  constexpr int widest_load() const { return kPacketBytes / bytes_of(format); }

  // Whether every row starts a multiple of `elements` after the first.
  constexpr bool has_rows_apart(int elements) const {
    return stride.w == 1 && (stride.n | stride.c | stride.d | stride.h) % elements == 0;
  }
  // Whether each row can be loaded so many elements at a time.
  constexpr bool has_rows_of(int elements) const {
    return aligned && has_rows_apart(elements) && extent.w % elements == 0;
  }
  // How many of `count` neighbours in a row one load can bring.
  constexpr int loaded_at_once(int count) const {
    const int most = count < widest_load() ? count : widest_load();
    return has_rows_of(most) ? most : 1;
  }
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

  // Input columns from one column of a product to the next.
  constexpr int column_step() const {
    return width.transposed ? 1 : static_cast<int>(width.stride);
  }
  // Whether each even column can be loaded together with the next, if the tensor is aligned.
  constexpr bool has_column_pairs() const {
    return column_step() == 1 && x.has_rows_apart(2) && x.extent.w % 2 == 0;
  }
};

// Where rows are short, a tile's columns run on from the end of one into the next, and on through
// planes and samples. What follows one another are bands: the planes and rows that one tile holds.
struct Wrap {
  int pitch;         // Columns from one band to the next, or 0 where a tile keeps to one band.
  int planes, rows;  // Bands of one phase along each axis.
  int plane_phases, row_phases;

  bool operator==(const Wrap&) const = default;
};

// How the four lanes that hold one channel share a tile. A row is `groups` groups of columns, and
// each lane has `run` adjacent columns of each group. After a wide pool, `copies` lanes hold the
// same ones.
struct Layout {
  int depth, rows, groups, run, copies;
  Axes extent;
  Wrap wrap{};

  constexpr bool wraps() const { return wrap.pitch > 0; }
  constexpr int slots() const { return groups * run; }
  constexpr int group_columns() const { return 4 / copies * run; }
  constexpr int columns() const { return groups * group_columns(); }
  // Whether a tile's rows are whole, and are better stored as one run than each by itself.
  constexpr bool joins_rows(int sector) const {
    return !wraps() && rows > 1 && columns() >= extent.w && extent.w % sector != 0;
  }
  bool operator==(const Layout&) const = default;
};

// Floats of staging for one channel's run, which may start anywhere in a sector. It keeps the
// channels in different banks.
constexpr int staged_pitch(int run, int sector) {
  return (run + 2 * sector - 2) / sector * sector + 4;
}

// The first of `blocks` blocks that takes phase number `phase` of `phases`. Each phase gets one,
// and the rest go by the work: `before` is that of the earlier phases, and `whole` that of all.
constexpr int first_block(int blocks, int phase, int phases, int before, int whole) {
  return phase + ((blocks - phases) * before + whole / 2) / whole;
}

// Lanes of a linear layer's loader that share a row of a chunk. See kernels/matrix.h.
constexpr int lanes_across(const Pipeline& pipe, int octets) {
  return pipe.is_native() ? octets : 2 * octets;
}

// Packets from one octet of such a chunk's rows to the next. The loader writes all of a row's
// octets at once, so they must lie in different banks.
constexpr int octet_pitch(int rows, int octets, bool is_packed) {
  return rows + (is_packed ? 0 : 8 / octets);
}

// The input that a tile reads, as [plane][row][column phase][octet of channels][column] packets.
// A strided convolution reads every stride-th column, so each phase of them gets its own line.
struct Patch {
  int first_plane, first_row, first_column;  // Relative to the tile's own place in the input.
  int planes, rows, phases, octets, pitch;
  int blanks;  // Packets of zeros that follow the others.

  constexpr int packets() const { return planes * rows * phases * octets * pitch; }
};

}  // namespace tailfuse::cuda
