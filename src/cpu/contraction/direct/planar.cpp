// The direct method with positions in its lanes. It needs no transposing between row-major tensors,
// and fills its lanes however few the channels are.
#include "cpu/contraction/direct/methods.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/contraction/direct/planes.h"
#include "cpu/dispatch.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::direct {
namespace {

// With one output channel to a group, no load is shared between channels, but it may be between
// rows.
int planar_slide_axis(const Stage& stage) {
  const bool is_forward = stage.steps[0].sliding.back().mode == Sliding::Mode::forward;
  return is_forward && stage.layer().group_channels == 1 ? slide_axis(stage) : -1;
}

class PlanarContractor final : public Contractor {
 public:
  PlanarContractor(const TileLayout& layout, const Stage& stage,
                   const ContractionOperands& operands)
      : Contractor(layout, stage, operands),
        own_(own_kernels<OwnKernels>(layout.kernels())),
        sliding_(stage.steps[0].sliding),
        last_(stage.rank() - 1),
        slide_axis_(planar_slide_axis(stage)),
        width_(layout.kernels().vector_width),
        planes_(layout, stage, operands.input.source) {
    Index floats = contraction_.depth * kCell;
    for (int axis = last_; axis > 1; floats *= sliding_[axis--].kernel) per_tap_[axis] = floats;
  }

  void fill(const Tile& tile) override {
    const Index each = contraction_.group_channels;
    const Range channels = tile.box[1];
    const Range groups = {channels.begin / each, ceil_div(channels.end, each)};
    planes_.lay_out(tile.box, groups.size() * contraction_.depth);
    input_ = planes_.pack({groups.begin * contraction_.depth, groups.end * contraction_.depth});
    const Index lanes = tile.box[last_].size();
    const Index period = period_of(sliding_[last_]);
    const Index made = period > 1 ? lanes : round_up(lanes, width_);
    if (made % kCell != 0) layout_.clear_spare_lanes(tile, made % kCell);

    Extents counts{};
    for (int axis = 0; axis < last_; ++axis)
      counts[axis] = std::min(period_of(sliding_[axis]), tile.box[axis].size());
    Extents phase{};
    do fill_rows(tile, phase);
    while (advance_within(phase, std::span(counts).first(last_)));
  }

  void restart() override { planes_.forget(); }

 private:
  // Every so many outputs along each axis, from `phase` on.
  Tile part_of(const Tile& tile, const Extents& phase) const {
    Tile part = tile;
    for (int axis = 0; axis <= last_; ++axis) {
      const Index period = period_of(sliding_[axis]);
      const Index first = tile.box[axis].begin + phase[axis];
      part.data += phase[axis] * (axis == last_ ? 1 : tile.stride[axis]);
      part.box[axis] = {first, first + ceil_div(tile.box[axis].end - first, period)};
      part.stride[axis] = period * (axis == last_ ? 1 : tile.stride[axis]);
    }
    return part;
  }

  // With all the phases of the last axis. Each is made on its own, and then they are interleaved.
  void fill_rows(const Tile& tile, Extents phase) {
    const Index lanes = tile.box[last_].size();
    const Index period = period_of(sliding_[last_]);
    const Index phases = std::min(period, lanes);
    const Tile first = part_of(tile, phase);
    if (!operands_.packed->is_finite) {
      for (; phase[last_] < phases; ++phase[last_]) multiply_one_by_one(part_of(tile, phase));
      return;
    }
    if (period == 1) return multiply(first);

    Strides strides{};
    Index floats = 1;
    for (int axis = last_; axis >= 0; --axis) {
      strides[axis] = floats;
      floats *= axis == last_ ? round_up(first.box[axis].size(), width_) : first.box[axis].size();
    }
    float* const dense = spare_.reserve(phases * floats);
    for (; phase[last_] < phases; ++phase[last_])
      multiply({dense + phase[last_] * floats, part_of(tile, phase).box, strides});
    const auto interleave = [&](Index start, Index count, Index rows) {
      Nest nest;
      for (int axis = 0; axis < last_; ++axis)
        nest.push({first.box[axis].size(), {first.stride[axis], strides[axis]}});
      nest.push({count, {period, 1}});
      nest.push({rows, {1, floats}});
      nest.run(first.data + start * period, {dense + start}, layout_.kernels().copy);
    };
    if (lanes >= period) interleave(0, lanes / period, period);
    if (lanes % period != 0) interleave(lanes / period, 1, lanes % period);
  }

  // In the order of the weights. The sliding micro-kernel goes through the taps of its own axis.
  void find_terms(const Box& box) {
    terms_.assign(1, {});
    const auto extend = [&](Index count, auto offset, Index weights) {
      std::swap(terms_, earlier_terms_);
      terms_.clear();
      for (const PlaneTerm term : earlier_terms_) {
        for (Index i = 0; i < count; ++i) {
          if (const std::optional<Index> input = offset(i))
            terms_.push_back({static_cast<int>(term.input + *input),
                              static_cast<int>(term.weights + i * weights)});
        }
      }
    };
    for (int axis = 2; axis <= last_; ++axis) {
      extend(
          axis == slide_axis_ ? 1 : sliding_[axis].kernel,
          [&](Index tap) { return planes_.offset(axis, box[axis].begin, tap); }, per_tap_[axis]);
    }
    extend(
        contraction_.depth, [&](Index c) { return std::optional(c * planes_.stride(1)); }, kCell);
  }

  // Those of a line of the sliding micro-kernel count as one.
  void find_vectors(const Tile& out) {
    vectors_.assign(1, {});
    for (int axis = last_; axis >= 0; --axis) {
      if (axis == 1 || axis == slide_axis_ || (axis == last_ && slide_axis_ >= 0)) continue;
      const Index count = ceil_div(out.box[axis].size(), axis == last_ ? width_ : 1);
      const Row step = axis == last_ ? Row{width_, width_}
                                     : Row{input_step_of(sliding_[axis]) * planes_.stride(axis),
                                           out.stride[axis]};
      const Index before = length(vectors_);
      vectors_.resize(before * count);
      for (Index i = before; i < before * count; ++i)
        vectors_[i] = {vectors_[i - before].input + step.input,
                       vectors_[i - before].out + step.out};
    }
  }

  const float* weights_of(Index channel) const {
    return operands_.packed->data.get() + channel / kCell * operands_.packer.panel_floats() +
           channel % kCell;
  }

  const float* input_of(const Tile& out, Index channel) const {
    const Index each = contraction_.group_channels;
    return input_ +
           (channel / each - out.box[1].begin / each) * contraction_.depth * planes_.stride(1);
  }

  void multiply(const Tile& out) {
    // Most tiles are like the one before.
    std::pair extents = {Strides{}, planes_.stride(0)};
    for (int axis = 0; axis <= last_; ++axis) extents.first[axis] = out.box[axis].size();
    if (std::exchange(listed_, extents) != extents ||
        sliding_[last_].mode == Sliding::Mode::transposed) {
      find_terms(out.box);
      find_vectors(out);
      runs_.clear();
      for (int i = 0; slide_axis_ >= 0 && i < length(terms_); ++i)
        runs_.push_back({terms_[i].input, terms_[i].weights});
    }
    if (slide_axis_ >= 0) return slide(out);
    constexpr Index kNearFloats = 4096;
    const Index each = contraction_.group_channels;
    const int accumulators = layout_.kernels().accumulators;
    // The inputs of so many vectors stay in L1 for all channels.
    const Index at_once =
        plane_channels(each, accumulators) == each
            ? length(vectors_)
            : std::max<Index>(kNearFloats / (contraction_.depth * width_) / 12, 1) * 12;
    const Index turns = ceil_div(length(vectors_), at_once);
    const Range channels = out.box[1];
    for (Index turn = 0; turn < turns; ++turn) {
      const Range own = {length(vectors_) * turn / turns, length(vectors_) * (turn + 1) / turns};
      for (Index first = channels.begin, count = 0; first < channels.end; first += count) {
        count = plane_channels(
            std::min({channels.end - first, kCell - first % kCell, each - first % each}),
            accumulators);
        own_.multiply_planes({.input = input_of(out, first),
                              .weights = weights_of(first),
                              .bias = &operands_.bias[first],
                              .out = out.data + (first - channels.begin) * out.stride[1],
                              .vectors = &vectors_[own.begin],
                              .vector_count = own.size(),
                              .terms = terms_.data(),
                              .term_count = length(terms_),
                              .channels = static_cast<int>(count),
                              .out_per_channel = out.stride[1],
                              .clamp = contraction_.finish.clamp});
      }
    }
  }

  void slide(const Tile& out) {
    const Sliding& along = sliding_[slide_axis_];
    Slide task{.runs = runs_.data(),
               .run_count = length(runs_),
               .vectors = ceil_div(out.box[last_].size(), width_),
               .outputs = out.box[slide_axis_].size(),
               .inputs = padded_inputs(along, out.box[slide_axis_]).size(),
               .taps = along.kernel,
               .stride = along.stride,
               .in_step = planes_.stride(slide_axis_),
               .weight_step = per_tap_[slide_axis_],
               .out_step = out.stride[slide_axis_],
               .out_per_slab = kCell,
               .clamp = contraction_.finish.clamp};
    for (Index c = out.box[1].begin; c < out.box[1].end; ++c) {
      task.weights = weights_of(c);
      task.bias = &operands_.bias[c];
      for (const Row& line : vectors_) {
        task.input = input_of(out, c) + line.input;
        task.out = out.data + (c - out.box[1].begin) * out.stride[1] + line.out;
        own_.slide_positions(task);
      }
    }
  }

  // A weight that is not finite must not meet the padding.
  void multiply_one_by_one(const Tile& out) const {
    Shape extents(layout_.rank());
    Shape kernel(layout_.rank());
    for (int axis = 0; axis <= last_; ++axis) {
      extents[axis] = out.box[axis].size();
      kernel[axis] = axis == 1 ? contraction_.depth : sliding_[axis].kernel;
    }
    Shape index(layout_.rank());
    Shape tap(layout_.rank());
    do {
      const Index channel = out.box[1].begin + index[1];
      float sum = 0;
      do {
        const float* input = input_of(out, channel) + tap[1] * planes_.stride(1);
        const float* weight = weights_of(channel) + tap[1] * kCell;
        bool is_real = true;
        for (int axis = 0; is_real && axis <= last_; ++axis) {
          const Index at = out.box[axis].begin + index[axis] * period_of(sliding_[axis]);
          is_real = axis == 1 || planes_.is_real(axis, at, tap[axis]);
          if (!is_real || axis == 1) continue;
          input += planes_.offset(axis, at, tap[axis]).value();
          weight += tap[axis] * per_tap_[axis];
        }
        if (is_real) sum += *input * *weight;
      } while (advance(tap, kernel));
      sum += operands_.bias[channel];
      const Clamp& clamp = contraction_.finish.clamp;
      out.data[std::inner_product(index.begin(), index.end(), out.stride.begin(), Index{0})] =
          clamp.is_hardswish ? sum * (std::clamp(sum + 3, 0.0f, 6.0f) * (1.0f / 6))
          : clamp.applies    ? std::min(std::max(sum, clamp.low), clamp.high)
                             : sum;
    } while (advance(index, extents));
  }

  const OwnKernels& own_;
  const std::vector<Sliding>& sliding_;
  int last_;
  int slide_axis_;
  Index width_;
  Strides per_tap_{};
  Planes planes_;
  const float* input_ = nullptr;
  Scratch spare_;
  std::pair<Strides, Index> listed_{};  // The extents and the input that the next three are for.
  std::vector<PlaneTerm> terms_;
  std::vector<SlideRun> runs_;
  std::vector<Row> vectors_;
  std::vector<PlaneTerm> earlier_terms_;
};

class Planar final : public Method {
 public:
  explicit Planar(const Contraction& layer) {
    if (layer.groups > 1) grid[1].span = layer.group_channels;  // Or two tiles pack one's input.
    steps_through_depth = reads_in_place = false;
    through = Through::clamps;
  }

  std::string describe(const Stage&) const override {
    return "direct, with positions in the lanes";
  }

  Cost cost(const Stage& stage, const Piece& tile) const override {
    const Machine& machine = tile.machine;
    const auto& k = machine.costs->planar;
    const Contraction& layer = stage.layer();
    const std::vector<Sliding>& sliding = stage.steps[0].sliding;
    const int last = stage.rank() - 1;
    const int along = planar_slide_axis(stage);
    const Index channels = tile.box[1].size();
    const Index period = period_of(sliding[last]);
    Extents input{};
    input[1] = ceil_div(channels, layer.group_channels) * layer.depth;
    double input_rows = real(input[1]);
    double rows = 1;
    double phases = 1;
    for (int axis = 0; axis <= last; ++axis) {
      if (axis == 1) continue;
      input[axis] = sliding[axis].input_range(tile.box[axis]).size();
      phases *= real(period_of(sliding[axis]));
      if (axis == last) continue;
      input_rows *= real(padded_inputs(sliding[axis], tile.box[axis]).size());
      if (axis != along) rows *= real(tile.box[axis].size());
    }
    const double row_vectors =
        real(ceil_div(tile.box[last].size(), period * machine.vector_width) * period);
    const double terms = real(layer.taps * layer.depth) / phases;
    const double row_floats = real(padded_inputs(sliding[last], tile.box[last]).size());
    const double bytes = input_rows * (row_floats + machine.vector_width) * sizeof(float);
    double cycles = k.tile + k.phase * phases +
                    input_rows * k.row * real(input_step_of(sliding[last])) +
                    bytes / kCellBytes * cycles_per_cell(bytes, machine) +
                    tile.reading_cycles(input) * k.reading;
    const Index step = input_step_of(sliding[last]);
    if (step > 2 || (step > 1 && tile.input_strides[last] != 1))
      cycles += input_rows * row_floats * k.single;
    if (period > 1)
      cycles +=
          real(channels) * rows * (real(tile.box[last].size()) * k.interleaved + k.interleaved_row);
    if (tile.box[last].size() % kCell != 0) cycles += real(channels) * rows * k.ragged_row;
    if (along >= 0) {
      cycles += real(channels) * rows *
                slide_cycles(sliding[along], tile.box[along].size(),
                             layer.taps / sliding[along].kernel * layer.depth,
                             row_vectors * k.split_loads, machine);
    } else {
      const Index each = std::min(channels, layer.group_channels);
      const int at_once = plane_channels(each, machine.accumulators);
      const double blocks = real(ceil_div(each, at_once) * channels) / real(each);
      const double vectors = std::max(rows * row_vectors, k.least_vectors * phases);
      const double spill = spilled(bytes, real(machine.l2_bytes));
      const bool splits = sliding[last].kernel > 1 && machine.vector_width == kCell;
      cycles += vectors * (terms *
                               std::max(real(channels) * (at_once > 4 ? k.shared_term : k.term),
                                        blocks * (splits ? k.split_load : k.load)) *
                               (1 + k.past_l2 * spill) +
                           real(channels) * k.finish) +
                blocks * phases * k.call;
    }
    // Offsets in the packed input have 32 bits.
    return {
        .per_piece = bytes < 0x1p32 ? cycles : INFINITY,
        .per_call = layer.frozen ? 0 : real(layer.taps * layer.depth * stage.domain[1]) * k.weight,
        .scratch_bytes = bytes};
  }

  PackedWeights pack(const Stage&, const WeightPacker& packer, int threads) const override {
    PackedWeights packed = packer.pack_all(threads);
    packed.is_finite = packer.are_finite(packed.data.get(), packer.slabs() * packer.panel_floats());
    return packed;
  }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<PlanarContractor>(layout, stage, operands);
  }
};

}  // namespace

std::shared_ptr<const Method> planar_method(const Contraction& layer) {
  return std::make_shared<Planar>(layer);
}

}  // namespace tailfuse::cpu::direct
