// A row of a linear layer's weights already is a row of couples, so it is read where it lies, and
// never packed. The input is transposed instead, and lies in the lanes. A pass keeps as much of it
// in L2 as fits, while a chunk of weights after another comes from memory.
#include <cstring>
#include <utility>

#include "base/interruption.h"
#include "cpu/contraction/bfloat16/methods.h"
#include "cpu/contraction/contractor.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::bfloat16 {
namespace {

constexpr Index kGroup = 96;  // Channels that are whole slabs, and whole chunks of any unit.

class InPlaceContractor final : public Contractor {
 public:
  InPlaceContractor(const Bfloat16Unit& unit, const TileLayout& layout, const Stage& stage,
                    const ContractionOperands& operands)
      : Contractor(layout, stage, operands), unit_(unit), lane_(layout.lane_axis()) {}

  void fill(const Tile& tile) override {
    Box box = tile.box;
    const Range channels = tile.box[lane_];
    for (Range pass; pass.end < contraction_.depth;) {
      pass = box[lane_] = {pass.end,
                           std::min(pass.end + contraction_.loops.depth, contraction_.depth)};
      if (std::exchange(packed_box_, box) != box) pack_input(box);
      for (Index first = channels.begin; first < channels.end; first += kGroup) {
        check_interruption();
        const Range group = {first, std::min(first + kGroup, channels.end)};
        float* const sums = sums_.reserve(panel_count() * kGroup * kPanelRows);
        multiply(group, pass, sums);
        add_to_tile(sums, group, pass.begin == 0, tile);
      }
    }
  }

  void restart() override { packed_box_ = {}; }

 private:
  Index panel_count() const { return ceil_div(length(rows_), kPanelRows); }
  Index lanes_of(Index panel) const {
    return std::min<Index>(kPanelRows, round_up(length(rows_), kCell) - panel * kPanelRows);
  }

  // Fills whole lines, with zeros after `count` terms. It may write a cell more.
  void copy_couples(float* to, Address from, Index step, Index count) {
    if (count % kLineTerms != 0) std::fill_n(to + count / kLineTerms * kCell, kCell, 0.0f);
    if (step == 1 && from.dtype == Dtype::bfloat16)
      return void(std::memcpy(to, from.at, count * sizeof(Bfloat16)));
    if (step != 1 || !from.holds_floats()) {
      Nest row;
      row.push({count, {1, step}});
      float* const floats = floats_.reserve(count + kLineTerms);
      row.copy(layout_.kernels(), floats, std::exchange(from, floats));
    }
    unit_.round_rows({.out = to, .in = from.floats(), .count = count});
  }

  // As [panel][couple][row].
  void pack_input(const Box& box) {
    constexpr Index kStretch = 1024;
    constexpr Index kPitch = kStretch / 2 + kCell;
    const Tensor& source = operands_.input.source;
    list_rows(std::span(box).first(lane_), *source.strides, rows_);
    const Range pass = box[lane_];
    const Index step = source.strides->back();
    couples_ = round_up(pass.size(), kLineTerms) / 2;
    panels_ = input_.reserve(round_up(length(rows_), kCell) * couples_);
    float* const staged = staged_.reserve(kCell * kPitch);
    for (Index row = 0; row < length(rows_); row += kCell) {
      const Index panel = row / kPanelRows;
      const Index count = std::min<Index>(kCell, length(rows_) - row);
      std::fill(staged + count * kPitch, staged + kCell * kPitch, 0.0f);
      for (Index k = 0; k < pass.size(); k += kStretch) {
        const Index terms = std::min(kStretch, pass.size() - k);
        for (Index i = 0; i < count; ++i)
          copy_couples(staged + i * kPitch, source.data + rows_[row + i] + (pass.begin + k) * step,
                       step, terms);
        layout_.kernels().copy({.out = panels_ + panel * kPanelRows * couples_ +
                                       k / 2 * lanes_of(panel) + row % kPanelRows,
                                .in = {staged},
                                .outer = {round_up(terms, kLineTerms) / 2, {lanes_of(panel), 1}},
                                .inner = {kCell, {1, kPitch}}});
      }
    }
  }

  // The sums are [panel][channel][row]. The panels share out the prefetching of the next chunk.
  void multiply(Range group, Range pass, float* sums) {
    const Tensor weights = operands_.packer.weights();
    const Index pitch = weights.strides->front();
    const Index bytes = weights.data.bytes();
    for (Index first = group.begin; first < group.end; first += unit_.chunk) {
      const Address start = weights.data + first * pitch + pass.begin;
      RowProduct product{.weights = static_cast<const Bfloat16*>(start.at),
                         .pitch = pitch,
                         .depth = 2 * couples_,
                         .ahead_pitch = pitch * bytes,
                         .ahead_per_line = ceil_div(kLineTerms * bytes, panel_count())};
      const Index count = std::min<Index>(unit_.chunk, contraction_.group_channels - first);
      if (start.dtype != Dtype::bfloat16 || count < unit_.chunk || pass.size() < product.depth) {
        const Index floats = staggered(couples_);
        float* const chunk = staged_.reserve(unit_.chunk * floats + kCell);
        for (Index i = 0; i < count; ++i)
          copy_couples(chunk + i * floats, start + i * pitch, 1, pass.size());
        std::fill(chunk + count * floats, chunk + unit_.chunk * floats, 0.0f);
        product.weights = reinterpret_cast<const Bfloat16*>(chunk);
        product.pitch = 2 * floats;
      }
      for (Index panel = 0; panel < panel_count(); ++panel) {
        product.panel = panels_ + panel * kPanelRows * couples_;
        product.lanes = lanes_of(panel);
        product.out = sums + (panel * kGroup + first - group.begin) * kPanelRows;
        product.ahead = (start + unit_.chunk * pitch + panel * product.depth / panel_count()).at;
        unit_.multiply_rows(product);
      }
    }
  }

  void add_to_tile(float* sums, Range group, bool is_first, const Tile& tile) const {
    const Kernels& kernels = layout_.kernels();
    alignas(64) std::array<float, std::size_t{kPanelRows} * kCell> turned;
    for (Index panel = 0; panel < panel_count(); ++panel, sums += kGroup * kPanelRows) {
      const Index rows = std::min<Index>(kPanelRows, length(rows_) - panel * kPanelRows);
      std::fill(sums + group.size() * kPanelRows, sums + round_up(group.size(), kCell) * kPanelRows,
                0.0f);
      for (Index channel = group.begin; channel < group.end; channel += kCell) {
        kernels.copy({.out = turned.data(),
                      .in = {sums + (channel - group.begin) * kPanelRows},
                      .outer = {lanes_of(panel), {kCell, 1}},
                      .inner = {kCell, {1, kPanelRows}}});
        float* const out = tile.data +
                           (channel - tile.box[lane_].begin) / kCell * tile.stride[lane_] +
                           panel * kPanelRows * kCell;
        kernels.map[static_cast<int>(Op::add)](
            {.out = out,
             .in = {turned.data(), is_first ? &operands_.bias[channel] : out},
             .inner = {rows, {kCell, kCell, is_first ? 0 : kCell}}});
      }
    }
  }

  const Bfloat16Unit& unit_;
  int lane_;
  std::vector<Index> rows_;  // Where each of the tile's starts in the input.
  Box packed_box_{};         // What the panels hold.
  float* panels_ = nullptr;
  Index couples_ = 0;  // In a pass.
  Scratch input_;
  Scratch staged_;
  Scratch floats_;
  Scratch sums_;
};

class InPlace final : public Method {
 public:
  explicit InPlace(const Bfloat16Unit& unit) : unit_(unit) {
    rounds_by_tile = true;
    steps_through_depth = reads_in_place = false;
  }

  std::string describe(const Stage&) const override {
    return concat(unit_.name, ", with the weights where they lie");
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const Machine& machine = tile.machine;
    const auto& k = machine.costs->couples;
    const Contraction& layer = stage.layer();
    Index rows = 1;
    for (int axis = 0; axis < stage.lane_axis; ++axis) rows *= tile.box[axis].size();
    const Index slabs = ceil_div(rows, kCell);
    const Index channels = round_up(tile.box[stage.lane_axis].size(), unit_.chunk);
    const Index lines = ceil_div(layer.depth, kLineTerms);
    const auto fit =
        static_cast<Index>(k.l2_reach * real(machine.l2_bytes) / kCellBytes) / (slabs * kCell);
    const Index passes = ceil_div(lines, std::max<Index>(fit, kLeastLines));
    const double vectors = real(slabs) + (slabs % (kPanelRows / kCell) == 1 ? k.lone_vector : 0);
    const double products =
        real(channels * lines) * vectors * kCell / 2 * k.slowdown * machine.dot_cycles();
    const double growth = layer.weights == Dtype::float32 ? 2 : 1;
    const double weight_lines = real(channels * lines) * growth;
    const double all_bytes = real(layer.group_channels * lines) * growth * kCellBytes;
    const double distant = machine.cold_weights ? 1 : spilled(all_bytes, kSharedCacheBytes);
    const bool copies = layer.weights != Dtype::bfloat16 || layer.depth % kLineTerms != 0;
    const double sums = real(passes * channels) *
                        (real(slabs) * k.cell + real(ceil_div(rows, kPanelRows)) * k.call);
    const double input = real(slabs * kCell * lines) * k.input_line /
                         (passes == 1 ? tiles_per_packing(stage, machine) : 1);
    const Index depth = ceil_div(lines, passes) * kLineTerms;
    return {
        .per_piece = std::hypot(products, weight_lines * (k.weight + k.weight_distant * distant)) +
                     (copies ? weight_lines * k.copied : 0) + sums + input + k.tile,
        .scratch_bytes = real(slabs * kCell * depth) * sizeof(Bfloat16),
        .loops = {.depth = depth}};
  }

  bool packs(const Stage&) const override { return false; }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<InPlaceContractor>(unit_, layout, stage, operands);
  }

 private:
  static constexpr Index kLeastLines = 4;  // Of a pass.

  const Bfloat16Unit& unit_;
};

}  // namespace

std::shared_ptr<const Method> in_place_method(const Bfloat16Unit& unit) {
  return std::make_shared<InPlace>(unit);
}

}  // namespace tailfuse::cpu::bfloat16
