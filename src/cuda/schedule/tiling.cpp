#include "cuda/schedule/tiling.h"

#include <array>

namespace tailfuse::cuda {
namespace {

using ir::Id;

constexpr std::array kColumnChoices = {8,  16, 24, 32,  40,  48,  56,  64, 72,
                                       80, 88, 96, 104, 112, 120, 128, 256};
constexpr std::array kRowChoices = {1, 2, 3, 4, 6, 8};
constexpr int kMostAccumulators = 128;  // Registers of a thread.
constexpr int kRoomyAccumulators = 96;
constexpr double kLongTail = 2500;  // Instructions of a thread.
constexpr int kPieceColumns = 64;   // See run_tail_in_pieces.
constexpr int kMostPhases = 9;
constexpr int kMostProducts = 256;  // In all phases together. Each is unrolled.
constexpr int kTermsPerFlush = 2048;
constexpr Index kMostCount = Index{1} << 29;  // Kernels keep coordinates and counts in an int.

// What one tile asks of a multiprocessor.
struct Load {
  double products = 0;
  double fetched_bytes = 0;  // From the L2 cache.
  double cells = 0;          // That the loader converts.
};

class Search {
 public:
  Search(const Progress& progress, Id seed, const Target& target, const Settings& settings)
      : progress_(progress),
        seed_(seed),
        node_(progress.plan.graph[seed]),
        target_(target),
        core_(std::min(settings.core, target.has_wgmma() ? Core::wgmma : Core::mma)),
        rounding_(node_.op == ir::Op::linear ? settings.linear : settings.convolution),
        extent_(TileAxes(node_).extents(node_.shape)) {}

  std::vector<Tiling> candidates() && {
    const plan::Plan& plan = progress_.plan;
    const Shape& x = plan.graph[node_.operands[0]].shape;
    const bool fits =
        element_count(x) > 0 && std::ranges::max(x) < kMostCount &&
        std::max({extent_.n, extent_.c, extent_.d, extent_.h, extent_.w}) < kMostCount;
    if (core_ == Core::generic || !fits || node_.attributes.groups > 1 ||
        !TileAxes(node_).view(node_.shape, broadcast_strides(plan, seed_))) {
      return {};
    }
    if (node_.op != ir::Op::linear) {
      try_convolutions(describe_convolution(plan, node_));
    } else if (as_matrix(plan, node_.operands[0])) {
      for (const int columns : kColumnChoices) {
        try_linear(x.back(), columns, 1);
        if (columns > kPieceColumns && columns % kPieceColumns == 0)
          try_linear(x.back(), columns, columns / kPieceColumns);
      }
    }
    std::ranges::stable_sort(found_, {}, &Tiling::cycles);
    return std::move(found_);
  }

 private:
  Tiling start(const Layout& layout, int pieces = 1) const {
    const int sets = layout.depth * layout.rows * layout.run / 2;
    // Without a way to move registers between warps, a wide tile leaves room for one consumer.
    const bool crowded =
        core_ == Core::mma && sets * 4 * layout.groups * pieces > kMostAccumulators / 2;
    Tiling tiling{.layout = layout, .tail = fuse_tail(progress_, seed_, layout)};
    tiling.pipe.core = core_;
    tiling.pipe.rounding = rounding_;
    tiling.pipe.consumers = crowded ? 1 : 2;
    tiling.pipe.sets = sets;
    tiling.pipe.columns = 8 * layout.groups * pieces;
    tiling.tail.tiles.w = round_up(tiling.tail.tiles.w, pieces);
    // The compiler interleaves a long tail until it has used every register, and if the sums leave
    // it few, it spills.
    const bool tight = sets * 4 * layout.groups > kRoomyAccumulators &&
                       (tiling.tail.instructions > kLongTail || node_.op == ir::Op::linear);
    tiling.tail.instructions *= pieces * (tight ? 1.5 : 1);
    return tiling;
  }

  void try_linear(Index depth, int columns, int pieces) {
    Tiling tiling = start({1, 1, columns / pieces / 8, 2, 1, extent_}, pieces);
    Pipeline& pipe = tiling.pipe;
    if (extent_.c <= kTileRows) pipe.consumers = 1;
    const int rows = pipe.consumers * kTileRows;
    tiling.octets =
        static_cast<int>(std::min<Index>(8 / pipe.parts(), round_up(ceil_div(depth, kOctet), 2)));
    pipe.chunks = static_cast<int>(ceil_div(depth, Index{tiling.octets} * kOctet));
    pipe.chunks_per_flush = kTermsPerFlush / (tiling.octets * kOctet);
    pipe.stage_bytes = (rows + columns) * tiling.octets * pipe.parts() * kCellBytes;
    tiling.tiles = ceil_div(extent_.c, rows) * ceil_div(extent_.w, columns);
    const double chunks = pipe.chunks;
    const Load load{.products = chunks * tiling.octets / 2 * pipe.consumers,
                    .fetched_bytes = chunks * pipe.stage_bytes};
    offer(std::move(tiling), load);
  }

  void try_convolutions(const Convolution& conv) {
    for (const Slide& slide : {conv.d, conv.h, conv.width}) {
      if (slide.stride > 16 || slide.kernel * slide.dilation > 1024 || slide.padding > 1024) return;
    }
    const Index taps = conv.d.kernel * conv.h.kernel * conv.width.kernel;
    const int column_phases = phase_count(conv.width, 1);
    for (const int depth : kRowChoices) {
      for (const int rows : kRowChoices) {
        if (depth > extent_.d || rows > extent_.h || taps > Index{2} * kMostProducts ||
            phase_count(conv.d, depth) * phase_count(conv.h, rows) > kMostPhases) {
          continue;
        }
        for (const int columns : kColumnChoices) {
          if (depth * rows * column_phases * columns / 2 > kMostAccumulators) break;
          try_chunks(conv, start({depth, rows, columns / 8, 2 * column_phases, 1, extent_}));
          if (Index{columns} * column_phases >= extent_.w) break;
        }
      }
    }
  }

  // Offers the tile with the best size of chunk.
  void try_chunks(const Convolution& conv, Tiling tiling) {
    const Layout& layout = tiling.layout;
    const Axes& tiles = tiling.tail.tiles;
    tiling.pipe.alternate = true;
    tiling.tiles = extent_.n * ceil_div(tiles.d, phase_count(conv.d, layout.depth)) *
                   ceil_div(tiles.h, phase_count(conv.h, layout.rows)) * tiles.w;
    const auto first = std::ssize(found_);
    for (int octets = 1; octets <= 8 && Index{octets} / 2 * kOctet < conv.x.extent.c; octets *= 2) {
      tiling.octets = octets;
      tiling.phases = tile_phases(conv, layout, octets);
      if (!try_phases(conv, tiling)) break;
    }
    const auto best =
        std::ranges::min_element(found_.begin() + first, found_.end(), {}, &Tiling::cycles);
    if (best == found_.end()) return;
    std::iter_swap(found_.begin() + first, best);
    found_.resize(first + 1);
  }

  bool try_phases(const Convolution& conv, Tiling tiling) {
    Pipeline& pipe = tiling.pipe;
    pipe.chunks = static_cast<int>(ceil_div(conv.x.extent.c, Index{tiling.octets} * kOctet));
    tiling.jobs = length(tiling.phases) * ceil_div(extent_.c, kTileRows);
    int steps = 0;
    int products = 0;
    int longest_sum = 1;
    Load load;  // Of the slowest phase, as all get the same number of blocks.
    for (const TilePhase& phase : tiling.phases) {
      const Patch& patch = phase.patch;
      if (Index{patch.planes} * patch.rows * patch.phases * patch.pitch > target_.shared_bytes)
        return false;
      steps = std::max(steps, length(phase.steps));
      products += length(phase.products);
      longest_sum = std::max(longest_sum, phase.longest_sum);
      load.products = std::max(load.products, 1.0 * pipe.chunks * length(phase.products));
      load.cells = std::max(load.cells, 1.0 * pipe.chunks * patch.cells());
    }
    if (products == 0 || products > kMostProducts) return false;
    pipe.chunks_per_flush = std::max(kTermsPerFlush / (2 * kOctet * longest_sum), 1);
    load.fetched_bytes = load.cells * kOctet * sizeof(float);

    const int chunk_bytes = steps * pipe.parts() * kStepBytes;
    pipe.stage_bytes = input_bytes(tiling);
    if (Index{chunk_bytes} * pipe.chunks < target_.shared_bytes) {
      Tiling resident = tiling;
      resident.pipe.resident_bytes = chunk_bytes * pipe.chunks;
      offer(std::move(resident), load);
    }
    pipe.stage_bytes += chunk_bytes;
    load.fetched_bytes += 1.0 * pipe.chunks * chunk_bytes;
    offer(std::move(tiling), load);
    return true;
  }

  void offer(Tiling tiling, const Load& load) {
    Pipeline& pipe = tiling.pipe;
    const int room = (target_.shared_bytes - pipe.ring_offset()) / pipe.stage_bytes;
    // A convolution's loader wants four teams, which need a multiple of four stages.
    pipe.stages = room >= kMostStages ? kMostStages : room >= 4 && pipe.alternate ? 4 : room;
    if (pipe.stages < 2 || tiling.tiles >= kMostCount / pipe.chunks) return;
    const Index per_job = std::clamp<Index>(target_.multiprocessors / tiling.jobs, 1, tiling.tiles);
    tiling.blocks = per_job * tiling.jobs;
    const Index rounds =
        ceil_div(tiling.tiles, per_job) * ceil_div(tiling.blocks, target_.multiprocessors);
    tiling.cycles = static_cast<double>(rounds) * tile_cycles(tiling, load) +
                    pipe.resident_bytes / kCacheBytesPerCycle +
                    2 * tiling.tail.deferred_bytes / kMemoryBytesPerCycle / target_.multiprocessors;
    found_.push_back(std::move(tiling));
  }

  // The units work side by side, but never overlap perfectly.
  double tile_cycles(const Tiling& tiling, const Load& load) const {
    const Pipeline& pipe = tiling.pipe;
    // A product needs columns / 2 cycles of the tensor cores, and shared memory gives 128 bytes a
    // cycle. Under mma.sync each of four warps reads all the columns.
    const double reads = 16 + pipe.columns * (core_ == Core::wgmma ? 0.25 : 1);
    const double multiplying =
        load.products * (pipe.parts() == 2 ? 3 : 1) * std::max(pipe.columns / 2.0, reads) +
        40.0 * pipe.chunks;
    const double tail = tiling.tail.instructions * (pipe.alternate ? 1 : pipe.consumers) + 200;
    const double issuing = tail + load.cells / kWarpgroup * 60;
    const double fetching = load.fetched_bytes / kCacheBytesPerCycle;
    const double storing = tiling.tail.stored_bytes / kMemoryBytesPerCycle /
                           static_cast<double>(tiling.tiles * tiling.jobs);
    const bool overlaps = pipe.alternate && pipe.consumers == 2;
    const double slowest =
        std::max({multiplying + (overlaps ? 0 : tail), issuing, fetching, storing});
    const double starved = pipe.stages < 4 ? 1.15 : 1;
    return starved * slowest + 0.25 * (multiplying + issuing + fetching + storing);
  }

  const Progress& progress_;
  Id seed_;
  const ir::Node& node_;
  const Target& target_;
  Core core_;
  Rounding rounding_;
  Axes extent_;
  std::vector<Tiling> found_;
};

}  // namespace

std::optional<Tiling> choose_tiling(const Progress& progress, Id seed, const Target& target,
                                    const Settings& settings) {
  std::vector<Tiling> ranked = Search(progress, seed, target, settings).candidates();
  if (ranked.empty()) return std::nullopt;
  return std::move(ranked[settings.tile_rank % length(ranked)]);
}

int input_bytes(const Tiling& tiling) {
  int cells = 0;
  for (const TilePhase& phase : tiling.phases) cells = std::max(cells, phase.patch.cells());
  return static_cast<int>(round_up(Index{cells} * tiling.pipe.parts() * kCellBytes, 128));
}

}  // namespace tailfuse::cuda
