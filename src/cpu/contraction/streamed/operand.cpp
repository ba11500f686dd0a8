#include "cpu/contraction/streamed/operand.h"

#include <cfloat>

#include "cpu/contraction/contractor.h"
#include "cpu/dispatch.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu::streamed {

static_assert(1 << kMostStrassenLevels <= kMostTerms);

BlockOperand::BlockOperand(const Kernels& kernels, int levels, Index depth)
    : kernels_(kernels),
      own_(own_kernels<OwnKernels>(kernels)),
      depth_(depth),
      parts_(Index{1} << levels),
      part_depth_(round_up(ceil_div(depth, parts_), kCell)),
      padded_(kMostTerms * kPassDepth) {}

void BlockOperand::reset(Tensor tensor, std::span<const Range> indices) {
  data_ = tensor.data;
  list_rows(indices, *tensor.strides, rows_);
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
  const auto pad = [&](float* to, Address data, Index size) {
    if (size > 0) copy_row(operand_.kernels_, to, data, size);
    std::fill(to + size, to + depth_, 0.0f);
    return to;
  };
  for (int t = 0; t < count_; ++t) {
    const Source& source = sources_[t];
    if (row >= source.rows) continue;
    const Address data = operand_.data_ + source.starts[row] + source.first;
    if (count_ == 1 && source.sign > 0) return void(pad(out, data, source.size));
    const bool is_ready = source.size == depth_ && data.holds_floats();
    terms[count] = {
        is_ready ? data.floats() : pad(&operand_.padded_[count * kPassDepth], data, source.size),
        source.sign};
    ++count;
  }
  if (count == 0) return void(pad(out, {}, 0));
  operand_.own_.combine(out, terms.data(), count, depth_ / kCell);
}

std::optional<std::array<Term, 2>> BlockOperand::Sum::as_two(Range rows) const {
  const auto is_whole = [&](const Source& each) {
    return each.size == depth_ && each.rows >= rows.end;
  };
  if (count_ == 0 || count_ > 2 || !operand_.data_.holds_floats() ||
      !std::all_of(sources_.begin(), sources_.begin() + count_, is_whole))
    return std::nullopt;
  const Term first = {term(0, rows.begin), sources_[0].sign};
  return std::array{
      first, count_ == 2 ? Term{term(1, rows.begin), sources_[1].sign} : Term{first.data, 0}};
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
  const Address values = data_ + rows_[row] + first;
  float& energy = energies_[row];
  energy += energy_of(kernels_, values, count);
  for (Index i = 0; energy == 0 && i < count; ++i) energy = values[i] != 0 ? FLT_MIN : 0;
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
