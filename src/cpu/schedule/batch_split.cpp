#include "cpu/schedule/batch_split.h"

#include <utility>

#include "cpu/cost/memory.h"

namespace tailfuse::cpu {
namespace {

// The axis that has as many rows for each sample. It is 1 where PyTorch spells an instance norm as
// a batch norm of one sample.
int batch_axis(const Node& node) { return node.rank() > 1 && node.shape[0] == 1 ? 1 : 0; }

// For a node with a batched operand.
bool keeps_samples_apart(const ir::Graph& graph, const Node& node, const std::vector<bool>& batched,
                         Index batch) {
  if (node.rank() == 0 || node.shape[batch_axis(node)] % batch != 0 ||
      element_count(node.shape) == 0)
    return false;
  if (node.op == Op::reshape) return true;
  const auto has_batch_as_channels = [&](Id id) {
    return batched[id] && batch_axis(graph[id]) == 1;
  };
  if (batch_axis(node) == 1 || std::ranges::any_of(node.operands, has_batch_as_channels))
    return node.op == Op::batch_norm && node.operands.size() == 1;
  const auto is_batched = [&](Id id) { return batched[id]; };
  const Attributes& at = node.attributes;
  const auto fits = [&](Id id) {
    const Node& operand = graph[id];
    if (operand.rank() < node.rank()) return !batched[id];
    return batched[id] ? operand.shape[0] == node.shape[0] : operand.shape[0] == 1;
  };
  if (node.kind() == Kind::map) return std::ranges::all_of(node.operands, fits);
  if (node.kind() == Kind::join)
    return at.axes[0] != 0 && std::ranges::all_of(node.operands, is_batched);
  if (node.op == Op::embedding) return !batched[node.operands[0]];
  if (node.op == Op::matmul && !batched[node.operands[1]] && graph[node.operands[1]].rank() <= 2)
    return graph[node.operands[0]].rank() > 1;
  if (node.op == Op::matmul || node.op == Op::attention) {
    return node.rank() > (node.op == Op::matmul ? 2 : 3) &&
           std::ranges::all_of(node.operands, fits) &&
           std::ranges::all_of(node.operands, [&](Id id) { return graph[id].rank() > 1; });
  }
  if (std::any_of(node.operands.begin() + 1, node.operands.end(), is_batched)) return false;
  switch (node.op) {
    case Op::gather:
    case Op::index_put:
      return false;
    case Op::triu:
    case Op::tril:
      return node.rank() > 2;
    case Op::permute:
      return at.axes[0] == 0;
    case Op::slice:
      return node.shape[0] == graph[node.operands[0]].shape[0] && at.stride[0] == 1;
    case Op::linear:
      return node.rank() > 1;
    case Op::batch_norm:
      return false;
    default:
      return !contains(at.axes, 0);
  }
}

// Which nodes carry the batch, or nothing if one mixes samples or an output has none.
std::optional<std::vector<bool>> batched_nodes(const ir::Graph& graph, Index batch) {
  std::vector<bool> batched(graph.size());
  const auto is_batched = [&](Id id) { return static_cast<bool>(batched[id]); };
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::input) {
      batched[id] = node.rank() > 0 && node.shape[0] == batch && element_count(node.shape) > 0;
    } else if (std::ranges::any_of(node.operands, is_batched)) {
      if (!keeps_samples_apart(graph, node, batched, batch)) return std::nullopt;
      batched[id] = true;
    }
  }
  const auto can_be_cut = [&](Id id) { return batched[id] && batch_axis(graph[id]) == 0; };
  return std::ranges::all_of(graph.outputs(), can_be_cut) ? std::optional(batched) : std::nullopt;
}

// As few samples to a part as pay for reading all weights again, shared evenly among the cores.
// The parts make up so many `samples` of the batch. If that is a dimension, they are as small as
// costs little, so that its sizes share a plan.
std::optional<Index> count_parts(const ir::Graph& graph, const std::vector<bool>& batched,
                                 const Node& input, Index samples, int cores) {
  constexpr int kLeastContractions = 3;  // With fewer, tiles already do all this.
  // For each weight, the FLOPs of a part at which reading it costs nothing, and at which it costs
  // little if it comes from a cache.
  constexpr double kAmpleFlops = 2000;
  constexpr double kModestFlops = 128;
  constexpr double kLeastFlops = 2e7;  // Each part pays the fixed costs of a call.
  constexpr Index kEnoughRounds = 16;  // For the last one to be short.
  constexpr Index kMostParts = 4096;
  int contractions = 0;
  double flops = 0;
  double weights = 0;
  double largest = 0;
  for (Id id = 0; id < graph.size(); ++id) {
    if (!batched[id]) continue;
    largest = std::max(largest, real(element_count(graph[id].shape)) * sizeof(float));
    flops += ir::flops(graph, graph[id]);
    if (!ir::has_weights(graph[id])) continue;
    ++contractions;
    weights += real(element_count(graph[graph[id].operands[1]].shape));
  }
  if (contractions < kLeastContractions) return std::nullopt;
  flops *= real(samples) / real(input.shape[0]);
  largest *= real(samples) / real(input.shape[0]);
  const bool is_open = !input.formulas.empty() && input.formulas[0].index == 0;
  std::optional<Index> best;
  for (Index parts = 2; parts <= std::min(samples, kMostParts); ++parts) {
    if (samples % parts != 0 || (parts % cores != 0 && parts < kEnoughRounds * cores)) continue;
    const double each = flops / real(parts);
    const bool needs_ample = weights * sizeof(float) > 3 * kSharedCacheBytes ||
                             (best && !is_open && largest / real(*best) <= kSharedCacheBytes);
    if (each < std::max(kLeastFlops, (needs_ample ? kAmpleFlops : kModestFlops) * weights)) break;
    best = parts;
  }
  return best;
}

bool is_cut(const Node& node, bool is_batched) {
  return is_batched && (node.kind() == Kind::source || node.kind() == Kind::view) &&
         node.op != Op::permute && node.attributes.shape[batch_axis(node)] != -1;
}

bool is_along_batch(const Node& node, const ir::Entry& entry) {
  return entry.list == &Attributes::shape && entry.index == batch_axis(node);
}

// The sizes at which the graph is its own part of so many samples, if there are any.
std::optional<Shape> sizes_of_part(const ir::Graph& graph, const Node& input,
                                   const std::vector<bool>& batched, Index samples) {
  const Shape& whole = graph.dimensions.sizes;
  if (whole.empty() || input.formulas.empty()) return std::nullopt;
  const int dimension = input.formulas[0].formula.as_dimension();
  if (dimension < 0) return std::nullopt;
  Shape sizes = whole;
  const Index batch = input.shape[0];
  if (std::exchange(sizes[dimension], samples) != batch ||
      graph.dimensions.unmet_by(sizes) != nullptr)
    return std::nullopt;
  for (Id id = 0; id < graph.size(); ++id) {
    bool awaits_cut = is_cut(graph[id], batched[id]);
    for (const ir::Entry& entry : graph[id].formulas) {
      const bool shrinks = is_along_batch(graph[id], entry) && std::exchange(awaits_cut, false);
      const auto extent = entry.formula.evaluate<Index>(whole);
      if (entry.formula.evaluate<Index>(sizes) != (shrinks ? extent / batch * samples : extent))
        return std::nullopt;
    }
    if (awaits_cut) return std::nullopt;
  }
  return sizes;
}

}  // namespace

std::optional<BatchSplit> split_batch(const ir::Graph& graph, int cores, Use use) {
  const auto first = std::ranges::find_if(
      graph.sources(), [&](Id id) { return graph[id].op == Op::input && graph[id].rank() > 0; });
  if (use == Use::never || first == graph.sources().end()) return std::nullopt;
  const Index batch = graph[*first].shape[0];
  const auto batched = batch > 1 ? batched_nodes(graph, batch) : std::nullopt;
  if (!batched) return std::nullopt;
  const auto sizes_for = [&](Index samples) {
    return sizes_of_part(graph, graph[*first], *batched, samples);
  };
  const std::optional<Index> parts =
      use == Use::wherever_possible ? batch
                                    : count_parts(graph, *batched, graph[*first], batch, cores);
  if (!parts) {
    const Index rest = batch % cores;
    const auto rest_sizes = rest > 0 && rest < batch ? sizes_for(rest) : std::nullopt;
    const auto fewer = rest_sizes ? count_parts(graph, *batched, graph[*first], batch - rest, cores)
                                  : std::nullopt;
    const auto sizes = fewer ? sizes_for((batch - rest) / *fewer) : std::nullopt;
    if (!rest_sizes || !fewer || !sizes) return std::nullopt;
    return BatchSplit{{*sizes}, *fewer, BatchPart{*rest_sizes}};
  }
  if (const auto sizes = sizes_for(batch / *parts)) return BatchSplit{{*sizes}, *parts};
  BatchSplit split{{graph.dimensions.sizes}, *parts};
  for (Id id = 0; id < graph.size(); ++id) {
    if (!is_cut(graph[id], (*batched)[id])) continue;
    const int axis = batch_axis(graph[id]);
    Shape& cuts = split.part.cuts;
    cuts.insert(cuts.end(), {id, axis, graph[id].attributes.shape[axis] / *parts});
  }
  return split;
}

ir::Graph with_cuts(const ir::Graph& whole, const Shape& cuts) {
  ir::Graph graph;
  graph.dimensions = whole.dimensions;
  auto cut = cuts.begin();
  for (Id id = 0; id < whole.size(); ++id) {
    Node node = whole[id];
    if (cut != cuts.end() && cut[0] == id) {
      node.attributes.shape[cut[1]] = cut[2];
      std::erase_if(node.formulas, [&](const auto& each) { return is_along_batch(node, each); });
      cut += 3;
    }
    graph.add(std::move(node));
  }
  for (const Id output : whole.outputs()) graph.add_output(output);
  return graph;
}

}  // namespace tailfuse::cpu
