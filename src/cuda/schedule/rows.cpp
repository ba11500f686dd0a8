#include "cuda/schedule/rows.h"

#include <bit>

#include "cuda/kernels/types.h"

namespace tailfuse::cuda {
namespace {

// 0 if the rows are too long. Where they lie side by side, each thread has its own.
int team_for(const Folding& folding) {
  constexpr Index kUsualTerms = 24;  // Of a thread.
  constexpr Index kMostTerms = 64;
  const Index terms = element_count(folding.terms);
  const auto wanted = std::bit_ceil(static_cast<std::uint64_t>(ceil_div(terms, kUsualTerms)));
  const auto team = static_cast<int>(
      folding.has_adjacent_terms() ? std::min<std::uint64_t>(wanted, kPlainBlock) : 1);
  return terms > 0 && terms <= team * kMostTerms ? team : 0;
}

bool broadcasts_to(const Shape& shape, const Shape& domain) {
  return std::ranges::equal(shape, domain,
                            [](Index own, Index whole) { return own == 1 || own == whole; });
}

}  // namespace

Folding::Folding(const ir::Node& reduction, const Shape& input)
    : results(reduction.shape), terms(input) {
  if (const Index groups = reduction.attributes.groups; groups > 1) {
    copies = results[1] / groups;
    results[1] = groups;
  }
  for (int axis = 0; axis < length(terms); ++axis) terms[axis] /= results[axis];
}

bool Folding::has_adjacent_terms() const {
  int inner = length(terms) - 1;
  while (inner > 0 && terms[inner] * results[inner] == 1) --inner;
  return terms[inner] > 1;
}

std::optional<RowStage> choose_rows(const Progress& progress, ir::Id seed) {
  const ir::Graph& graph = progress.plan.graph;
  const ir::Kind kind = graph[seed].kind();
  if (kind != ir::Kind::map && kind != ir::Kind::reduce) return std::nullopt;
  const Shape domain = graph[kind == ir::Kind::map ? seed : graph[seed].operands[0]].shape;
  std::optional<Folding> folding;
  int passes = 0;  // Over the domain, if each reduction had a stage of its own.
  const auto accept = [&](ir::Id id) {
    const ir::Node& node = graph[id];
    if (node.kind() == ir::Kind::map) {
      passes += node.shape == domain && (id == seed || folding) ? 1 : 0;
      return node.shape == domain || (folding && broadcasts_to(node.shape, domain));
    }
    if (node.kind() != ir::Kind::reduce || graph[node.operands[0]].shape != domain) return false;
    const Folding own(node, domain);
    if (folding ? own != *folding : team_for(own) == 0) return false;
    folding = own;
    ++passes;
    return true;
  };
  if (!accept(seed)) return std::nullopt;
  Stage stage = grow(progress, seed, accept);
  if (!folding || passes < 2) return std::nullopt;
  return RowStage{std::move(stage), *folding, team_for(*folding)};
}

}  // namespace tailfuse::cuda
