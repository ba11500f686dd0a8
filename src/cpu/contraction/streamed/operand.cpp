#include "cpu/contraction/streamed/operand.h"

#include <cfloat>

namespace tailfuse::cpu::streamed {

static_assert(1 << kMostStrassenLevels <= kMostTerms);

BlockOperand::BlockOperand(const Kernels& kernels, int levels, Index depth)
    : kernels_(kernels),
      depth_(depth),
      parts_(Index{1} << levels),
      part_depth_(round_up(ceil_div(depth, parts_), kCell)),
      padded_(kMostTerms * kPassDepth) {}

void BlockOperand::reset(Tensor tensor, std::span<const Range> indices) {
  rows_.assign(1, tensor.data);
  for (int axis = length(indices) - 1; axis >= 0; --axis) {
    const Index inner = length(rows_);
    rows_.resize(inner * indices[axis].size());
    for (Index i = indices[axis].size() - 1; i >= 0; --i) {
      const Index offset = (indices[axis].begin + i) * (*tensor.strides)[axis];
      for (Index row = 0; row < inner; ++row) rows_[i * inner + row] = rows_[row] + offset;
    }
  }
  part_rows_ = round_up(ceil_div(length(rows_), parts_), kCell);
  energies_.assign(rows_.size(), 0);
}

BlockOperand::Sum::Sum(BlockOperand& operand, const Parts& parts, Range depth)
    : operand_(operand), depth_(depth.size()) {
  for (const Part& part : parts) {
    const Index row = part.row * operand.part_rows_;
    const Index first = part.column * operand.part_depth_ + depth.begin;
    if (row >= length(operand.rows_) || first >= operand.depth_) continue;
    sources_[count_++] = {.starts = &operand.rows_[row],
                          .rows = length(operand.rows_) - row,
                          .first = first,
                          .size = std::min(depth_, operand.depth_ - first),
                          .sign = part.sign};
  }
}

void BlockOperand::Sum::write(Index row, float* out) const {
  std::array<Term, kMostTerms> terms;
  int count = 0;
  const auto pad = [&](const float* data, Index size) {
    float* padded = &operand_.padded_[count * kPassDepth];
    std::fill(std::copy_n(data, size, padded), padded + depth_, 0.0f);
    return padded;
  };
  for (int t = 0; t < count_; ++t) {
    const Source& source = sources_[t];
    if (row >= source.rows) continue;
    const float* data = source.starts[row] + source.first;
    terms[count] = {source.size < depth_ ? pad(data, source.size) : data, source.sign};
    ++count;
  }
  if (count == 0) terms[0] = {pad(out, 0), 1};
  operand_.kernels_.combine(out, terms.data(), std::max(count, 1), depth_ / kCell);
}

void BlockOperand::Sum::measure(Index row) const {
  for (int t = 0; t < count_; ++t) {
    const Source& source = sources_[t];
    if (row >= source.rows) continue;
    operand_.measure(source.starts + row - operand_.rows_.data(), source.first, source.size);
  }
}

// Only zeros make an energy of 0.
void BlockOperand::measure(Index row, Index first, Index count) {
  const float* const values = rows_[row] + first;
  float& energy = energies_[row];
  energy += kernels_.energy(values, count);
  if (energy == 0 && std::any_of(values, values + count, [](float x) { return x != 0; }))
    energy = FLT_MIN;
}

void BlockOperand::measure_all() {
  for (int row = 0; row < length(rows_); ++row) measure(row, 0, depth_);
}

float BlockOperand::mixed_energy(Range rows) const {
  float most = 0;
  for (Index row = rows.begin; row < rows.end; ++row) {
    EnergyRange mixed;
    for (Index other = row % part_rows_; other < length(rows_); other += part_rows_)
      mixed.add(energies_[other]);
    if (!(energies_[row] >= mixed.floor()) || mixed.is_faint()) return NAN;
    most = std::max(most, mixed.most());
  }
  return most;
}

}  // namespace tailfuse::cpu::streamed
