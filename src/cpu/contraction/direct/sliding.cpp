// The direct method for depthwise convolutions, and for groups of two or four channels in and out.
// Its lanes hold channels, and it slides along one axis.
#include "cpu/contraction/direct/methods.h"

#include "cpu/contraction/contractor.h"
#include "cpu/dispatch.h"

namespace tailfuse::cpu::direct {
namespace {

class SlidingContractor final : public Contractor {
 public:
  SlidingContractor(const TileLayout& layout, const Stage& stage,
                    const ContractionOperands& operands, int axis)
      : Contractor(layout, stage, operands),
        own_(own_kernels<OwnKernels>(layout.kernels())),
        sliding_(stage.steps[0].sliding),
        axis_(axis),
        reader_(layout, operands.input) {
    Index floats = contraction_.depth * kCell;
    for (int a = stage.rank() - 1; a > 1; floats *= sliding_[a--].kernel) per_tap_[a] = floats;
    runs_.reserve(contraction_.taps / sliding_[axis].kernel * contraction_.depth);
  }

  void fill(const Tile& tile) override {
    const Range channels = tile.box[1];
    input_box_ = operands_.phases.input_box(tile.box);
    input_box_[1] = channels;
    const float* const input = find_input();
    const Sliding& along = sliding_[axis_];
    const Index width = layout_.kernels().vector_width;
    const Index per_slab = operands_.packer.panel_floats();
    Slide task{
        .weights = operands_.packed->data.get() + channels.begin / kCell * per_slab,
        .bias = operands_.bias.data() + channels.begin,
        .vectors = ceil_div(channels.size(), width),
        .outputs = tile.box[axis_].size(),
        .first = tile.box[axis_].begin * along.stride - along.padding - input_box_[axis_].begin,
        .inputs = input_box_[axis_].size(),
        .taps = along.kernel,
        .stride = along.stride,
        .in_step = strides_[axis_],
        .weight_step = per_tap_[axis_],
        .out_step = tile.stride[axis_],
        .weights_per_slab = per_slab,
        .out_per_slab = tile.stride[1],
        .group = static_cast<int>(contraction_.depth),
        .clamp = contraction_.finish.clamp};
    runs_.clear();
    for (int c = 0; c < task.group; ++c)
      runs_.push_back({.weights = Index{c} * kCell, .channel = c});
    slide_lines(tile, 0, task, input, tile.data);
    if (const Index lanes = task.vectors * width % kCell; lanes > 0 && contraction_.through.empty())
      layout_.clear_spare_lanes(tile, lanes);
  }

  void restart() override { cleared_ = 0; }

 private:
  const float* find_input() {
    if (!contraction_.in_place.empty()) {
      std::ranges::copy(contraction_.in_place, strides_.begin());
      return reader_.locate(input_box_).floats();
    }
    const Index lanes = round_up(stage_.tile[1], kCell);
    const auto [strides, floats] = layout_.packed_positions(input_box_, staggered(lanes));
    strides_ = strides;
    float* const packed = input_.reserve(floats);
    // Spare lanes never reach a result, but stale bits in them may be subnormal, which is slow.
    if (input_box_[1].size() % kCell != 0 && floats > cleared_)
      std::fill_n(packed, cleared_ = floats, 0.0f);
    if (floats > 0) reader_.read(input_box_, packed, strides);
    return packed;
  }

  // For each index along this axis and the later ones. `runs_` has the taps of the earlier ones.
  void slide_lines(const Tile& tile, int axis, Slide& task, const float* input, float* out) {
    if (axis == layout_.rank()) {
      task.input = input;
      task.out = out;
      task.runs = runs_.data();
      task.run_count = length(runs_);
      return own_.slide_channels(task);
    }
    if (axis == 1 || axis == axis_) return slide_lines(tile, axis + 1, task, input, out);
    const Sliding& sliding = sliding_[axis];
    std::vector<SlideRun>& earlier = earlier_[axis];
    earlier = runs_;
    for (Index i = tile.box[axis].begin; i < tile.box[axis].end; ++i, out += tile.stride[axis]) {
      const Taps taps = sliding.taps(i);
      runs_.clear();
      for (const SlideRun& run : earlier) {
        for (Index j = 0; j < taps.count; ++j) {
          runs_.push_back({run.input + j * sliding.input_step() * strides_[axis],
                           run.weights + (taps.first + j * sliding.tap_step()) * per_tap_[axis],
                           run.channel});
        }
      }
      const Index shift = taps.count > 0 ? taps.input - input_box_[axis].begin : 0;
      slide_lines(tile, axis + 1, task, input + shift * strides_[axis], out);
    }
  }

  const OwnKernels& own_;
  const std::vector<Sliding>& sliding_;
  int axis_;
  Strides per_tap_{};
  Reader reader_;
  Scratch input_;
  Index cleared_ = 0;
  Box input_box_{};
  Strides strides_{};  // Of the input.
  std::vector<SlideRun> runs_;
  std::array<std::vector<SlideRun>, kMaxRank> earlier_;
};

class SlidingMethod final : public Method {
 public:
  SlidingMethod(int axis, bool lies_in_cells) : axis_(axis) {
    steps_through_depth = false;
    reads_in_place = lies_in_cells;
    through = Through::clamps;
  }

  std::string describe(const Stage&) const override {
    return concat("direct, sliding along axis ", axis_);
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const Machine& machine = tile.machine;
    const auto& k = machine.costs->sliding;
    const Contraction& layer = stage.layer();
    Extents input{};
    input[1] = tile.box[1].size();
    double bytes = real(round_up(input[1], kCell)) * sizeof(float);
    double lines = 1;
    for (int axis = 0; axis < stage.rank(); ++axis) {
      if (axis == 1) continue;
      input[axis] = stage.steps[0].sliding[axis].input_range(tile.box[axis]).size();
      bytes *= real(input[axis]);
      if (axis != axis_) lines *= real(tile.box[axis].size());
    }
    const Sliding& along = stage.steps[0].sliding[axis_];
    const double vectors = real(ceil_div(input[1], machine.vector_width));
    const double per_line = slide_cycles(along, tile.box[axis_].size(),
                                         layer.taps / along.kernel * layer.depth, vectors, machine);
    const bool packs = layer.in_place.empty();
    return {.per_piece = lines * per_line + k.tile +
                         tile.reading_cycles(input) * (packs ? 1 : k.in_place) +
                         (packs ? bytes / kCellBytes * cycles_per_cell(bytes, machine) : 0),
            .scratch_bytes = packs ? bytes : 0};
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<SlidingContractor>(layout, stage, operands, axis_);
  }

 private:
  int axis_;
};

}  // namespace

int slide_axis(const Stage& stage) {
  for (int axis = stage.rank() - 1; axis > 1; --axis) {
    const Sliding& sliding = stage.steps[0].sliding[axis];
    if (axis != stage.lane_axis && sliding.mode == Sliding::Mode::forward &&
        sliding.dilation == 1 && sliding.stride <= kMostSlideStride && sliding.kernel > 2)
      return axis;
  }
  return -1;
}

double slide_cycles(const Sliding& along, Index outputs, Index runs, double vectors,
                    const Machine& machine) {
  const auto& k = machine.costs->sliding;
  const double strips = real(ceil_div(outputs, kSlideOutputs));
  // A short strip still makes some of the products of the outputs that it lacks.
  const double made = std::min(strips * kSlideOutputs, real(outputs) + real(along.kernel - 1) / 2);
  return k.line + strips * k.strip +
         vectors * (strips * k.finish +
                    real(runs) * (made * real(along.kernel) * k.term + strips * k.run));
}

std::shared_ptr<const Method> sliding_method(const Schedule& plan, const Stage& stage) {
  const Contraction& layer = stage.layer();
  const int axis = slide_axis(stage);
  if (axis < 0 || layer.depth != layer.group_channels ||
      (layer.depth > 1 && (4 % layer.depth != 0 || stage.steps[0].sliding[axis].kernel != 3)))
    return nullptr;
  return std::make_shared<SlidingMethod>(axis, plan.lies_in_cells(stage.intake.source, 1));
}

}  // namespace tailfuse::cpu::direct
