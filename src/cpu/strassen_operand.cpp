#include "cpu/strassen_operand.h"

namespace tailfuse::cpu {

static_assert(1 << plan::kMostStrassenLevels <= kMostTerms);

StrassenOperand::StrassenOperand(const Kernels& kernels, int levels, Index depth)
    : kernels_(kernels),
      depth_(depth),
      parts_(Index{1} << levels),
      part_depth_(round_up(ceil_div(depth, parts_), kCell)),
      padded_(kMostTerms * kPassDepth) {}

void StrassenOperand::reset(std::vector<const float*> rows, Index granule) {
  rows_ = std::move(rows);
  part_rows_ = round_up(ceil_div(length(rows_), parts_), granule);
  energies_.assign(rows_.size(), 0);
}

StrassenOperand::Piece StrassenOperand::piece(const plan::Part& part, Index row,
                                              Range depth) const {
  row += part.row * part_rows_;
  const Index first = part.column * part_depth_ + depth.begin;
  if (row >= length(rows_) || first >= depth_) return {};
  return {rows_[row] + first, std::min(depth.size(), depth_ - first)};
}

void StrassenOperand::sum(const Parts& parts, Index row, Range depth, float* out, Index out_step) {
  std::array<Term, kMostTerms> terms;
  int count = 0;
  for (const plan::Part& part : parts) {
    auto [data, size] = piece(part, row, depth);
    if (size == 0 && (count > 0 || &part != &parts.back())) continue;
    if (size < depth.size()) {
      float* padded = padded_.data() + count * kPassDepth;
      std::fill(std::copy_n(data, size, padded), padded + depth.size(), 0.0f);
      data = padded;
    }
    terms[count++] = {data, part.sign};
  }
  kernels_.combine(out, out_step, terms.data(), count, depth.size() / kCell);
}

void StrassenOperand::list_pieces(const Parts& parts, Index row, Range depth,
                                  std::vector<const float*>& pieces) const {
  for (const plan::Part& part : parts) {
    if (const auto [data, size] = piece(part, row, depth); size > 0) pieces.push_back(data);
  }
}

float StrassenOperand::measure(Index row) {
  return energies_[row] = kernels_.energy(rows_[row], depth_);
}

void StrassenOperand::measure(const Parts& parts, Index row, Range depth) {
  for (const plan::Part& part : parts) {
    if (const auto [data, size] = piece(part, row, depth); size > 0)
      energies_[part.row * part_rows_ + row] += kernels_.energy(data, size);
  }
}

float StrassenOperand::mixed_energy(Range rows) const {
  float most = 0;
  for (Index row = rows.begin; row < rows.end; ++row) {
    EnergyRange mixed;
    for (Index other = row % part_rows_; other < length(rows_); other += part_rows_)
      mixed.add(energies_[other]);
    if (!(energies_[row] >= mixed.floor())) return NAN;
    most = std::max(most, mixed.most());
  }
  return most;
}

}  // namespace tailfuse::cpu
