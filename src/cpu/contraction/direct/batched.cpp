// The product of two computed tensors. Each matrix has a second operand of its own, so a tile packs
// the panels that it needs as it goes.
#include "base/interruption.h"
#include "cpu/contraction/contractor.h"
#include "cpu/contraction/direct/methods.h"
#include "cpu/contraction/panel.h"
#include "cpu/kernels/bfloat16_unit.h"

namespace tailfuse::cpu::direct {
namespace {

class BatchedContractor final : public Contractor {
 public:
  BatchedContractor(const Bfloat16Unit* unit, const TileLayout& layout, const Stage& stage,
                    const ContractionOperands& operands)
      : Contractor(layout, stage, operands),
        unit_(unit),
        reader_(layout, operands.input),
        lane_(layout.lane_axis()) {}

  void fill(const Tile& tile) override {
    rows_.resize(tile.box[lane_ - 1].size());
    for (Index row = 0; row < length(rows_); ++row)
      rows_[row] = {row * pitch(), row * tile.stride[lane_ - 1]};
    fill_matrices(tile, tile.box, 0, operands_.packer.weights().data);
  }

  void restart() override {}

 private:
  // Of the packed rows. Their couples take their place, and may end in a whole cell.
  Index pitch() const { return round_up(contraction_.depth_step, unit_ != nullptr ? kCell : 1); }

  void fill_matrices(const Tile& tile, Box box, int axis, Address second) {
    if (axis == lane_ - 1) return multiply(tile, box, second);
    const Index stride = (*operands_.packer.weights().strides)[axis];
    for (Index i = tile.box[axis].begin; i < tile.box[axis].end; ++i) {
      box[axis] = {i, i + 1};
      fill_matrices(tile, box, axis + 1, second + i * stride);
    }
  }

  void multiply(const Tile& tile, Box box, Address second) {
    const Kernels& kernels = layout_.kernels();
    const Shape& strides = *operands_.packer.weights().strides;
    const Index step = contraction_.depth_step;
    const Index width = Index{kernels.panel_slabs} * kCell;
    const Range columns = box[lane_];
    float* const out = layout_.locate(tile, box);
    float* const input = input_.reserve(length(rows_) * pitch() + bfloat16::kLineTerms);
    float* const panel = panel_.reserve(step * width);
    const TapRun run;
    for (Index first = 0; first < contraction_.depth; first += step) {
      check_interruption();
      box[lane_] = {first, std::min(first + step, contraction_.depth)};
      reader_.read(box, input, layout_.packed_positions(box, pitch()).first);
      const Index terms = box[lane_].size();
      if (unit_ != nullptr)
        unit_->round_rows({input, pitch(), input, pitch(), length(rows_), terms});
      Product product{
          .input = input,
          .weights = panel,
          .rows = rows_.data(),
          .row_count = length(rows_),
          .runs = &run,
          .run_count = 1,
          .depth = unit_ != nullptr ? ceil_div(terms, 2) : terms,
          .weights_per_slab = step * kCell,
          .out_per_slab = tile.stride[lane_],
          .clamp = first + step >= contraction_.depth ? contraction_.finish.clamp : Clamp{},
          .is_distant = true};
      for (Index column = columns.begin; column < columns.end; column += width) {
        product.channels = static_cast<int>(std::min(width, columns.end - column));
        pack_panel(kernels,
                   {second + first * strides[lane_ - 1] + column * strides[lane_], terms,
                    strides[lane_ - 1], product.channels, strides[lane_]},
                   panel, product.weights_per_slab);
        for (Index slab = 0; unit_ != nullptr && slab * kCell < product.channels; ++slab)
          unit_->couple_cells(panel + slab * step * kCell, panel + slab * step * kCell, terms);
        product.out = out + (column - columns.begin) / kCell * product.out_per_slab;
        product.addend = first > 0 ? product.out : nullptr;
        (unit_ != nullptr ? unit_->multiply : kernels.multiply)(product);
      }
    }
  }

  const Bfloat16Unit* unit_;
  Reader reader_;
  int lane_;
  std::vector<Row> rows_;
  Scratch input_;
  Scratch panel_;
};

class Batched final : public Method {
 public:
  explicit Batched(const Bfloat16Unit* unit) : unit_(unit) {
    reads_in_place = false;
    through = Through::clamps;
  }

  std::string describe(const Stage& stage) const override {
    return concat(unit_ != nullptr ? concat(unit_->name, ", ") : "", "direct, matrix by matrix, ",
                  stage.layer().depth_step, " terms at a time");
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const Machine& machine = tile.machine;
    const auto& k = machine.costs->direct;
    const Contraction& layer = stage.layer();
    const int lane = stage.lane_axis;
    Extents input{};
    double matrices = 1;
    for (int axis = 0; axis < lane; ++axis) {
      input[axis] = tile.box[axis].size();
      matrices *= axis < lane - 1 ? real(input[axis]) : 1;
    }
    input[lane] = layer.depth_step;
    const double rows = real(input[lane - 1]);
    const double steps = real(ceil_div(layer.depth, layer.depth_step));
    const double slabs = real(ceil_div(tile.box[lane].size(), kCell));
    const double panels = std::ceil(slabs / machine.panel_slabs);
    const double narrow = 1 + k.narrow_panel * (panels * machine.panel_slabs / slabs - 1);
    const double vectors = machine.vectors_per_cell();
    const double per_term = k.slowdown * std::max(rows + k.extra_rows, k.least_rows) * narrow *
                                vectors / 2 * (unit_ != nullptr ? machine.dot_cycles() / 2 : 1) +
                            k.pack * vectors + k.pack_distant;
    const double per_slab =
        real(layer.depth) * per_term + steps * (k.call + k.finish * rows * vectors);
    const double packed_bytes = rows * real(layer.depth_step) * sizeof(float);
    const double sum_bytes = rows * slabs * kCellBytes;
    const double rereading = steps * (panels * packed_bytes + sum_bytes) / kCellBytes * k.reread *
                             spilled(packed_bytes + sum_bytes, k.l2_reach * real(machine.l2_bytes));
    return {.per_piece = matrices * (slabs * per_slab + rereading) +
                         steps * tile.reading_cycles(input) + k.tile,
            .scratch_bytes = packed_bytes};
  }

  bool packs(const Stage&) const override { return false; }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<BatchedContractor>(unit_, layout, stage, operands);
  }

 private:
  const Bfloat16Unit* unit_;
};

}  // namespace

std::shared_ptr<const Method> batched_method(const Bfloat16Unit* unit) {
  return std::make_shared<Batched>(unit);
}

}  // namespace tailfuse::cpu::direct
