#include "cuda/schedule/tiling.h"

#include <array>
#include <numeric>

#include "cuda/schedule/storage.h"

namespace tailfuse::cuda {
namespace {

constexpr std::array kColumnChoices = {8,  16, 24, 32,  40,  48,  56,  64, 72,
                                       80, 88, 96, 104, 112, 120, 128, 256};
constexpr std::array kRowChoices = {1, 2, 3, 4, 6, 8};
constexpr int kMostAccumulators = 128;  // Registers of a thread.
constexpr int kRoomyAccumulators = 96;
constexpr double kLongTail = 2500;  // Instructions of a thread.
constexpr int kMostPhases = 9;
constexpr int kMostProducts = 256;  // In all phases together. Each is unrolled.
constexpr Index kShortRow = 128;    // Columns of a product. Longer rows fill their tiles.
constexpr int kMostLoads = 96;      // Words that a thread of a linear layer's loader holds.
// Up to here, two more products cost less than a pass over the weights that makes them float16.
constexpr Index kFewRows = 256;
// A linear layer of so many FLOPs packs an operand that so many tiles would each convert.
constexpr double kPackingFlops = 1e10;
constexpr Index kPackingTiles = 16;
constexpr int kTermsPerFlush = 2048;
constexpr Index kMostCount = Index{1} << 29;  // Kernels keep coordinates and counts in an int.

class Search {
 public:
  Search(const Progress& progress, Id seed, const Target& target, const Policy& policy)
      : progress_(progress),
        seed_(seed),
        node_(progress.plan.graph[seed]),
        target_(target),
        policy_(policy),
        core_(std::min(policy.core, target.has_wgmma() ? Core::wgmma : Core::mma)),
        rounding_(rounding_of(progress.plan.graph, node_, policy)),
        frozen_(has_frozen_weights(progress.plan, node_, policy)),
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
    if (node_.op != Op::linear) {
      try_convolutions(describe_convolution(plan, node_));
    } else if (as_matrix(plan, node_.operands[0])) {
      for (const int columns : kColumnChoices) {
        try_linear(x.back(), columns, 1);
        for (const int piece : {32, 64}) {  // See LinearLayer::run_in_pieces.
          if (columns > 64 && columns % piece == 0) try_linear(x.back(), columns, columns / piece);
        }
      }
    }
    std::ranges::stable_sort(found_, {}, &Tiling::cycles);
    return std::move(found_);
  }

 private:
  Tiling start(const Layout& layout, int pieces) const {
    const int sets = layout.depth * layout.rows * layout.run / 2;
    // Without a way to move registers between warps, a wide tile leaves room for one consumer.
    const bool crowded =
        core_ == Core::mma && sets * 4 * layout.groups * pieces > kMostAccumulators / 2;
    Tiling tiling{.layout = layout, .tail = fuse_tail(progress_, seed_, layout)};
    tiling.pipe.core = core_;
    tiling.pipe.rounding = rounding_;
    tiling.pipe.split = rounding_ == Rounding::none;
    tiling.pipe.staging_bytes = tiling.tail.staging_bytes;
    tiling.pipe.consumers = crowded ? 1 : 2;
    tiling.pipe.sets = sets;
    tiling.pipe.columns = 8 * layout.groups * pieces;
    tiling.tail.tiles.w = round_up(tiling.tail.tiles.w, pieces);
    // The compiler interleaves a long tail until it has used every register, and if the sums leave
    // it few, it spills. One that stores what it takes statistics of holds each value twice.
    const bool is_full = tiling.pipe.sets * tiling.pipe.columns / 2 > kRoomyAccumulators;
    const std::vector<Step>& steps = tiling.tail.stage.steps;
    const bool holds_twice =
        std::ranges::any_of(steps, &Step::open) && tiling.tail.staging_bytes > 0;
    const bool is_long =
        node_.op == Op::linear ? layout.columns() > 32 : tiling.tail.instructions > kLongTail;
    tiling.tail.instructions *= pieces * (!is_full ? 1 : holds_twice ? 2.5 : is_long ? 1.5 : 1);
    return tiling;
  }

  // Of a linear layer.
  View operand(int i) const {
    View view = as_matrix(progress_.plan, node_.operands[i]).value();
    view.aligned = is_aligned(progress_.plan, node_.operands[i], policy_);
    return view;
  }

  // In the loader's registers. See kernels/fetched.h.
  int words_of_octet(int i) const {
    const View view = operand(i);
    return bytes_of(view.format) == 2 && view.has_rows_of(kOctet) ? kOctet / 2 : kOctet;
  }

  void try_linear(Index depth, int columns, int pieces) {
    Tiling tiling = start({1, 1, columns / pieces / 8, 2, 1, extent_}, pieces);
    Pipeline& pipe = tiling.pipe;
    if (extent_.c <= kTileRows) pipe.consumers = 1;
    const int rows = pipe.consumers * kTileRows;
    pipe.split = pipe.split || (pipe.scales() && extent_.c <= kFewRows && !frozen_);
    const bool is_large = ir::flops(progress_.plan.graph, node_) >= kPackingFlops;
    tiling.packs_input = pipe.scales() || (is_large && extent_.w >= kPackingTiles * columns);
    tiling.packs_weights =
        frozen_ || pipe.scales() || (is_large && extent_.c >= kPackingTiles * rows);
    pipe.converts = !tiling.packs_input || !tiling.packs_weights;
    pipe.team_warps = 4;
    // The sum of weight(operand) over the rows of both that pass through the loader.
    const auto over_loaded = [&](int octets, const auto& weight) {
      const int at_once = pipe.team_warps * kWarp / lanes_across(pipe, octets);
      return (tiling.packs_input
                  ? 0
                  : std::min<Index>(rows, round_up(extent_.c, at_once)) * weight(0)) +
             (tiling.packs_weights ? 0 : round_up(columns, at_once) * weight(1));
    };
    const int packed = (tiling.packs_input ? rows : 0) + (tiling.packs_weights ? columns : 0);
    const auto words = [&](int octets) {  // That a team holds.
      return over_loaded(octets, [&](int i) { return words_of_octet(i); }) * octets;
    };
    const auto is_too_deep = [&](int octets) {
      return words(octets) > Index{kMostLoads} * kWarpgroup ||
             (rows + columns) * octets * pipe.parts() * kPacketBytes > 48 << 10 ||
             Index{octets / 2} * kOctet >= depth;
    };
    for (tiling.octets = 8; tiling.octets > 2 && is_too_deep(tiling.octets);) tiling.octets /= 2;
    // Two teams have twice the loads in flight, if their registers hold the chunks.
    if (2 * words(tiling.octets) <= Index{kMostLoads} * kWarpgroup) pipe.team_warps = 2;
    const Index converted = over_loaded(tiling.octets, [](int) { return 1; });
    const Index bytes =
        over_loaded(tiling.octets, [&](int i) { return bytes_of(operand(i).format); });
    pipe.chunks = static_cast<int>(ceil_div(depth, Index{tiling.octets} * kOctet));
    pipe.chunks_per_flush = kTermsPerFlush / (tiling.octets * kOctet);
    pipe.stage_bytes = (octet_pitch(rows, tiling.octets, tiling.packs_input) +
                        octet_pitch(columns, tiling.octets, tiling.packs_weights)) *
                       tiling.octets * pipe.parts() * kPacketBytes;
    tiling.tiles = ceil_div(extent_.c, rows) * ceil_div(extent_.w, columns);
    const double octets = 1.0 * pipe.chunks * tiling.octets;
    const Load load{
        .products = octets / 2 * pipe.consumers,
        .loaded_bytes = octets * static_cast<double>(bytes) * kOctet,
        .copied_bytes = octets * static_cast<double>(packed) * pipe.parts() * kPacketBytes,
        .packets = octets * static_cast<double>(converted)};
    offer(std::move(tiling), {load});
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
        const Layout layout{depth, rows, 0, 2 * column_phases, 1, extent_};
        try_widths(conv, layout, extent_.w);
        if (extent_.w <= kShortRow * column_phases) try_wrapped(conv, layout);
      }
    }
  }

  void try_wrapped(const Convolution& conv, Layout layout) {
    const int plane_phases = phase_count(conv.d, layout.depth);
    const int row_phases = phase_count(conv.h, layout.rows);
    Wrap& wrap = layout.wrap = {
        .pitch = wrap_pitch(conv) * layout.run / 2,
        .planes = static_cast<int>(ceil_div(extent_.d, Index{layout.depth} * plane_phases)),
        .rows = static_cast<int>(ceil_div(extent_.h, Index{layout.rows} * row_phases)),
        .plane_phases = plane_phases,
        .row_phases = row_phases};
    const Index bands = extent_.n * wrap.planes * wrap.rows;
    if (bands > 1 && bands < kMostCount / wrap.pitch) try_widths(conv, layout, bands * wrap.pitch);
  }

  // Up to the first that covers `length` columns. A tile that wraps is longer than a row.
  void try_widths(const Convolution& conv, Layout layout, Index length) {
    for (const int columns : kColumnChoices) {
      layout.groups = columns / 8;
      if (2 * layout.depth * layout.rows * layout.slots() > kMostAccumulators) break;
      if (layout.columns() > layout.wrap.pitch) try_chunks(conv, start(layout, 1));
      if (layout.columns() >= length) break;
    }
  }

  // Offers the tile with the best size of chunk.
  void try_chunks(const Convolution& conv, Tiling tiling) {
    const Layout& layout = tiling.layout;
    const Axes& tiles = tiling.tail.tiles;
    tiling.pipe.alternate = tiling.pipe.converts = true;
    tiling.pipe.team_warps = 1;
    tiling.channel_blocks = ceil_div(extent_.c, kTileRows);
    tiling.tiles = tiles.n * ceil_div(tiles.d, phase_count(conv.d, layout.depth)) *
                   ceil_div(tiles.h, phase_count(conv.h, layout.rows)) * tiles.w;
    const auto first = std::ssize(found_);
    for (int octets = 1; octets <= 8 && Index{octets} / 2 * kOctet < conv.x.extent.c; octets *= 2) {
      tiling.octets = octets;
      tiling.phases = tile_phases(conv, layout, octets, tiling.pipe.is_native());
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
    int steps = 0;
    int products = 0;
    int longest_sum = 1;
    std::vector<Load> loads;
    for (const TilePhase& phase : tiling.phases) {
      const Patch& patch = phase.patch;
      if (Index{patch.planes} * patch.rows * patch.phases * patch.pitch > target_.shared_bytes)
        return false;
      steps = std::max(steps, length(phase.steps));
      products += length(phase.products);
      longest_sum = std::max(longest_sum, phase.longest_sum);
      const bool keeps_offsets =
          !tiling.layout.wraps() &&
          patch.packets() <= kKeptOffsets * kWarp * (conv.has_column_pairs() ? 2 : 1);
      const double packets = 1.0 * pipe.chunks * patch.packets();
      loads.push_back({.products = 1.0 * pipe.chunks * length(phase.products),
                       .loaded_bytes = packets * kOctet * bytes_of(conv.x.format),
                       .packets = packets * (keeps_offsets ? 1 : 2)});
    }
    if (products == 0 || products > kMostProducts) return false;
    pipe.chunks_per_flush = std::max(kTermsPerFlush / (2 * kOctet * longest_sum), 1);

    const int chunk_bytes = steps * pipe.parts() * kStepBytes;
    pipe.stage_bytes = input_bytes(tiling);
    if (Index{chunk_bytes} * pipe.chunks < target_.shared_bytes) {
      Tiling resident = tiling;
      resident.pipe.resident_bytes = chunk_bytes * pipe.chunks;
      offer(std::move(resident), loads);
    }
    pipe.stage_bytes += chunk_bytes;
    for (int i = 0; i < length(loads); ++i) {
      loads[i].copied_bytes =
          1.0 * pipe.chunks * length(tiling.phases[i].steps) * pipe.parts() * kStepBytes;
    }
    offer(std::move(tiling), loads);
    return true;
  }

  // `loads` has one entry for each phase.
  void offer(Tiling tiling, const std::vector<Load>& loads) {
    Pipeline& pipe = tiling.pipe;
    const int room =
        std::min((target_.shared_bytes - pipe.ring_offset()) / pipe.stage_bytes, kMostStages);
    if (room < 1 || tiling.tiles >= kMostCount / pipe.chunks) return;
    pipe.teams = std::min(4 / pipe.team_warps, room);
    pipe.stages = room / pipe.teams * pipe.teams;
    share_out(tiling, loads, target_);
    found_.push_back(std::move(tiling));
  }

  const Progress& progress_;
  Id seed_;
  const Node& node_;
  const Target& target_;
  const Policy& policy_;
  Core core_;
  Rounding rounding_;
  bool frozen_;
  Axes extent_;
  std::vector<Tiling> found_;
};

}  // namespace

int Tiling::first_block(int count, int phase) const {
  return cuda::first_block(count, phase, length(work),
                           std::reduce(work.begin(), work.begin() + phase),
                           std::reduce(work.begin(), work.end()));
}

std::optional<Tiling> choose_tiling(const Progress& progress, Id seed, const Target& target,
                                    const Policy& policy) {
  std::vector<Tiling> ranked = Search(progress, seed, target, policy).candidates();
  if (ranked.empty()) return std::nullopt;
  return std::move(ranked[policy.tile_rank % length(ranked)]);
}

int input_bytes(const Tiling& tiling) {
  int packets = 0;
  for (const TilePhase& phase : tiling.phases)
    packets = std::max(packets, phase.patch.packets() + phase.patch.blanks);
  return static_cast<int>(round_up(Index{packets} * tiling.pipe.parts() * kPacketBytes, 128));
}

}  // namespace tailfuse::cuda
