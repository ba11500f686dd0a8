#include "cpu/contraction/direct/planes.h"

#include <utility>

#include "cpu/tile/nest.h"

namespace tailfuse::cpu::direct {

Range padded_inputs(const Sliding& sliding, Range out) {
  const Index reach = (sliding.kernel - 1) * sliding.dilation;
  if (sliding.mode != Sliding::Mode::transposed)
    return {out.begin * sliding.stride - sliding.padding,
            (out.end - 1) * sliding.stride - sliding.padding + reach + 1};
  return {floor_div(out.begin + sliding.padding - reach, sliding.stride),
          (out.end - 1 + sliding.padding) / sliding.stride + 1};
}

void Planes::lay_out(const Box& out, Index channels) {
  const Box real = real_;
  const Strides strides = strides_;
  Index floats = 0;
  for (int axis = last_; axis >= 0; --axis) {
    const Sliding& sliding = sliding_[axis];
    const Range padded = padded_[axis] =
        axis == 1 ? Range{0, channels} : padded_inputs(sliding, out[axis]);
    const Range read = axis == 1 ? padded : sliding.input_range(out[axis]);
    real_[axis] =
        read.empty() ? Range{} : Range{read.begin - padded.begin, read.end - padded.begin};
    if (axis == last_) {
      // The last vector of outputs may have spare lanes.
      const Index step = input_step_of(sliding);
      const Index spare =
          -ceil_div(out[axis].size(), period_of(sliding)) & (layout_.kernels().vector_width - 1);
      const Index slack = period_of(sliding) > 1 ? layout_.kernels().vector_width : spare;
      strides_[axis] =
          round_up(ceil_div(padded.size(), step) + slack, layout_.kernels().vector_width);
      floats = strides_[axis] * step;
      continue;
    }
    strides_[axis] = axis == 1 ? staggered(round_up(floats, kCell)) : floats;
    floats = strides_[axis] * padded.size();
  }
  is_clear_ = is_clear_ && real == real_ && strides == strides_ && floats == floats_;
  floats_ = floats;
}

const float* Planes::pack(Range channels) {
  float* const packed = scratch_.reserve(floats_);
  const Shape& from_strides = *source_.strides;
  const Index step = input_step_of(sliding_[last_]);
  bool has_all_rows = true;
  for (int axis = 0; axis < last_; ++axis)
    has_all_rows = has_all_rows && real_[axis].size() == padded_[axis].size();
  const Range along = real_[last_];
  const bool clears = !std::exchange(is_clear_, true);
  if (clears && has_all_rows && step == 1 && along.size() >= strides_[last_] * 3 / 4) {
    for (const Range end : {Range{0, along.begin}, Range{along.end, strides_[last_]}}) {
      if (end.empty()) continue;
      static constexpr float kZero = 0;
      Nest nest;
      for (int axis = 0; axis < last_; ++axis) nest.push({padded_[axis].size(), {strides_[axis]}});
      nest.push({end.size(), {1}});
      nest.run(packed + end.begin, {&kZero}, layout_.kernels().copy);
    }
  } else if (clears) {
    std::fill_n(packed, floats_, 0.0f);
  }

  Nest rows;
  float* to = packed;
  Address from = layout_.start_of(source_) + channels.begin * from_strides[1];
  for (int axis = 0; axis < last_; ++axis) {
    if (real_[axis].empty()) return packed;
    rows.push(
        {axis == 1 ? channels.size() : real_[axis].size(), {strides_[axis], from_strides[axis]}});
    to += real_[axis].begin * strides_[axis];
    from += (padded_[axis].begin + real_[axis].begin) * from_strides[axis];
  }
  for (Index first = along.begin; first < std::min(along.begin + step, along.end); ++first) {
    Nest nest = rows;
    nest.push({ceil_div(along.end - first, step), {1, step * from_strides[last_]}});
    nest.copy(layout_.kernels(), to + first % step * strides_[last_] + first / step,
              from + (padded_[last_].begin + first) * from_strides[last_]);
  }
  return packed;
}

std::optional<Index> Planes::input_of(int axis, Index out, Index tap) const {
  const Sliding& sliding = sliding_[axis];
  if (sliding.mode != Sliding::Mode::transposed)
    return out * sliding.stride - sliding.padding + tap * sliding.dilation;
  const Index spread = out + sliding.padding - tap * sliding.dilation;
  return spread % sliding.stride == 0 ? std::optional(spread / sliding.stride) : std::nullopt;
}

std::optional<Index> Planes::offset(int axis, Index out, Index tap) const {
  const std::optional<Index> input = input_of(axis, out, tap);
  if (!input) return std::nullopt;
  const Index index = *input - padded_[axis].begin;
  if (axis < last_) return index * strides_[axis];
  const Index step = input_step_of(sliding_[axis]);
  return index % step * strides_[axis] + index / step;
}

bool Planes::is_real(int axis, Index out, Index tap) const {
  const std::optional<Index> input = input_of(axis, out, tap);
  return input && *input >= 0 && *input < sliding_[axis].input;
}

}  // namespace tailfuse::cpu::direct
