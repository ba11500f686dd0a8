#include "cpu/contraction/winograd/forms.h"

#include <cmath>
#include <optional>

#include "cpu/kernels/winograd_matrices.h"

namespace tailfuse::cpu::winograd {
namespace {

std::optional<Cut> cut(const Sliding& sliding, Index outputs) {
  const bool transposed = sliding.mode == Sliding::Mode::transposed;
  if (transposed ? sliding.dilation != 1 : sliding.stride != 1) return std::nullopt;
  const Index taps = ceil_div(sliding.kernel, sliding.stride);
  if (taps < 2 || sliding.dilation > sliding.output || outputs + taps - 1 > kMostPoints ||
      sliding.stride > kMostSpan / outputs)
    return std::nullopt;
  if (!transposed)
    return Cut{.outputs = outputs,
               .taps = taps,
               .first_input = -sliding.padding,
               .dilation = sliding.dilation};

  // Output o takes tap k from input (o + padding - k) / stride. Starting where o + padding - kernel
  // is a multiple of the stride, `stride` outputs in a row have windows that begin at one input.
  const Index long_phases = sliding.kernel - (taps - 1) * sliding.stride;
  const Index first = floor_div(sliding.padding - long_phases, sliding.stride);
  return Cut{.outputs = outputs,
             .taps = taps,
             .phases = sliding.stride,
             .short_phases = sliding.stride - long_phases,
             .first_output = first * sliding.stride + long_phases - sliding.padding,
             .first_input = first + 2 - taps};
}

// The variance at the worst output, for each tap.
constexpr double variance_of(int outputs, int taps) {
  const int n = outputs + taps - 1;
  const Matrix input = input_matrix(n);
  const Matrix weight = evaluation_matrix(n, taps);
  const Matrix output = evaluation_matrix(n, outputs);
  const auto energy = [](const auto& row) {
    double sum = 0;
    for (const double x : row) sum += x * x;
    return sum;
  };
  double worst = 0;
  for (int j = 0; j < outputs; ++j) {
    double variance = 0;
    for (int i = 0; i < n; ++i)
      variance += output[i][j] * output[i][j] * energy(weight[i]) * energy(input[i]);
    worst = std::max(worst, variance);
  }
  return worst / taps;
}

double growth_along(const Cut& axis) {
  static constexpr auto kVariances = [] {
    std::array<std::array<double, kMostPoints>, kMostPoints> all{};
    for (int outputs = 2; outputs < kMostPoints; ++outputs) {
      for (int taps = 2; outputs + taps - 1 <= kMostPoints; ++taps)
        all[outputs][taps] = variance_of(outputs, taps);
    }
    return all;
  }();
  return std::sqrt(kVariances[axis.outputs][axis.taps]);
}

// Adds every way to finish `form`, which has the first axes.
void extend(const std::vector<Sliding>& sliding, Form& form, std::vector<Form>& forms) {
  if (error_growth(form) > kMostGrowth) return;
  const bool transforms = std::ranges::any_of(form, &Cut::transformed);
  if (form.size() == sliding.size()) {
    if (transforms) forms.push_back(form);
    return;
  }
  const Sliding& next = sliding[form.size()];
  const auto add = [&](const Cut& axis) {
    form.push_back(axis);
    extend(sliding, form, forms);
    form.pop_back();
  };
  if (next.is_identity()) return add({});
  // One axis may stay direct. If it could be cut, then only the first is worth trying.
  if (std::ranges::none_of(form, &Cut::direct) && (!transforms || !cut(next, 2)))
    add({.direct = true});
  for (Index outputs = 2; const auto axis = cut(next, outputs); ++outputs) {
    add(*axis);
    if (axis->span() + axis->first_output >= next.output) break;
  }
  for (Index taps = 3;
       sliding.size() == 3 && taps < next.kernel && next.mode == Sliding::Mode::forward; ++taps) {
    Sliding chunk = next;
    chunk.kernel = taps;
    std::optional<Cut> axis = cut(chunk, taps);
    if (!axis) break;
    axis->chunks = ceil_div(next.kernel, taps);
    add(*axis);
  }
}

}  // namespace

Index Cut::first_slot(Index phase) const {
  const Index short_ones = std::min(phase, short_phases);
  return short_ones * slots_of(0) + (phase - short_ones) * points();
}

Range Cut::patches(Range out) const {
  return {(out.begin - first_output) / span() * dilation,
          ceil_div(out.end - first_output, span()) * dilation};
}

Range Cut::inputs(Range patches) const {
  return {input_of(patches.begin), input_of(patches.end) + (taps - 1) * dilation};
}

Index kernel_index(const Sliding& sliding, Index phase, Index tap) {
  if (sliding.mode != Sliding::Mode::transposed) return tap;
  return sliding.kernel + phase - sliding.stride * (tap + 1);
}

Index weight_slots(const Cut& axis, const Sliding& sliding) {
  return axis.transformed() ? axis.first_slot(axis.phases) * axis.chunks : sliding.kernel;
}

double error_growth(const Form& axes) {
  double growth = 1;
  for (const Cut& axis : axes) growth *= axis.transformed() ? growth_along(axis) : 1;
  return growth;
}

std::vector<Form> accurate_forms(const std::vector<Sliding>& sliding) {
  std::vector<Form> forms;
  Form form;
  form.reserve(sliding.size());
  extend(sliding, form, forms);
  return forms;
}

}  // namespace tailfuse::cpu::winograd
