#include "cuda/schedule/rows.h"

#include <bit>

#include "cuda/kernels/types.h"

namespace tailfuse::cuda {
namespace {

// 0 if the rows are too long.
int team_for(const Grouping& grouping) {
  constexpr Index kUsualTerms = 24;  // Of a thread.
  constexpr Index kMostTerms = 64;
  constexpr Index kSideBySideTerms = 32;
  constexpr int kLeastSideBySide = 16;  // Rows of a block, which so reads whole sectors.
  const Index terms = element_count(grouping.terms);
  const bool adjacent = grouping.has_adjacent_terms();
  const auto wanted = std::bit_ceil(
      static_cast<std::uint64_t>(ceil_div(terms, adjacent ? kUsualTerms : kSideBySideTerms)));
  const auto team = static_cast<int>(
      std::min<std::uint64_t>(wanted, kPlainBlock / (adjacent ? 1 : kLeastSideBySide)));
  return terms > 0 && terms <= team * kMostTerms ? team : 0;
}

bool broadcasts_to(const Shape& shape, const Shape& domain) {
  return std::ranges::equal(shape, domain,
                            [](Index own, Index whole) { return own == 1 || own == whole; });
}

}  // namespace

Grouping::Grouping(const Node& reduction, const Shape& input)
    : results(reduction.shape), terms(input) {
  if (const Index groups = reduction.attributes.groups; groups > 1) {
    copies = results[1] / groups;
    results[1] = groups;
  }
  for (int axis = 0; axis < length(terms); ++axis) terms[axis] /= results[axis];
}

bool Grouping::has_adjacent_terms() const {
  int inner = length(terms) - 1;
  while (inner > 0 && terms[inner] * results[inner] == 1) --inner;
  return terms[inner] > 1;
}

std::optional<RowStage> choose_rows(const Progress& progress, Id seed) {
  const ir::Graph& graph = progress.plan.graph;
  const Kind kind = graph[seed].kind();
  if (kind != Kind::map && kind != Kind::reduce) return std::nullopt;
  const Shape domain = graph[kind == Kind::map ? seed : graph[seed].operands[0]].shape;
  std::optional<Grouping> grouping;
  int passes = 0;  // Over the domain, if each reduction had a stage of its own.
  const auto accept = [&](Id id) {
    const Node& node = graph[id];
    if (!node.is_float()) return false;
    if (node.kind() == Kind::map) {
      passes += node.shape == domain && (id == seed || grouping) ? 1 : 0;
      return node.shape == domain || (grouping && broadcasts_to(node.shape, domain));
    }
    if (node.kind() != Kind::reduce || graph[node.operands[0]].shape != domain) return false;
    const Grouping own(node, domain);
    if (grouping ? own != *grouping : team_for(own) == 0) return false;
    grouping = own;
    ++passes;
    return true;
  };
  if (!accept(seed)) return std::nullopt;
  Stage stage = grow(progress, seed, accept);
  if (!grouping || passes < 2) return std::nullopt;
  return RowStage{std::move(stage), *grouping, team_for(*grouping)};
}

}  // namespace tailfuse::cuda
