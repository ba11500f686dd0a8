#include "cuda/codegen/typed_source.h"

#include "cuda/schedule/views.h"
#include "ir/indexing.h"

namespace tailfuse::cuda {
namespace {

// How far the indices move a point `at` within tensor `indexed`.
std::string picked_offset(ModuleWriter& writer, Id id, const ir::Indexing& indexing, Id indexed) {
  const plan::Plan& plan = writer.plan();
  const Node& node = plan.graph[id];
  std::vector<std::string> terms;
  for (int i = ir::first_indices(node.op); i < length(node.operands); ++i) {
    const Id ids = node.operands[i];
    const Index axis = indexing.axis_of(i);
    const Index extent = plan.graph[indexed].shape[axis];
    const Shape strides(indexing.in_indices(i, broadcast_strides(plan, ids)));
    terms.push_back(
        concat("checked_index<", indexing.counts_from_end() ? -extent : 0, ", ", extent, ">(",
               writer.tensor(ids, strides), "::load(args, at), ",
               writer.add_check(id, "index ",
                                concat(" is out of range for axis ", axis, ", which has ", extent,
                                       extent == 1 ? " element" : " elements")),
               ") * ", broadcast_strides(plan, indexed)[axis]));
  }
  return join(terms, " + ");
}

std::string indexed_tensor(ModuleWriter& writer, const ir::Indexing& indexing, Id id) {
  return writer.tensor(id, Shape(indexing.in_indexed(broadcast_strides(writer.plan(), id))));
}

std::string interpolation(ModuleWriter& writer, const Node& node) {
  const Attributes& at = node.attributes;
  const Index inputs = writer.plan().graph[node.operands[0]].shape[at.axes[0]];
  const auto ratio = [](Index a, Index b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  const double spacing = at.align_corners   ? ratio(inputs - 1, std::max<Index>(at.shape[0] - 1, 1))
                         : at.scale.empty() ? ratio(inputs, at.shape[0])
                                            : 1 / at.scale[0];
  return concat("interpolate<", writer.tensor(node.operands[0]), ", ", at.axes[0], ", ", inputs,
                ", ", at.window[0], ">(args, at, ", at.align_corners ? "0, " : "0.5, ",
                std::hexfloat, spacing, ")");
}

}  // namespace

std::string typed_elementwise(ModuleWriter& writer, Id id, std::vector<std::string> operands) {
  const ir::Graph& graph = writer.plan().graph;
  const Node& node = graph[id];
  const char* const type = element_type(node.dtype);
  if (node.op == Op::cast) return concat("cast<", type, ">(", operands[0], ")");
  const bool compares_floats = std::ranges::any_of(node.operands, [&](Id each) {
    return graph[each].is_float() && graph[each].op != Op::constant;
  });
  for (int i = 0; !compares_floats && i < length(operands); ++i) {
    if (const Node& number = graph[node.operands[i]]; number.op == Op::constant)
      operands[i] = whole_literal(static_cast<Index>(number.value));
  }
  if (may_reject(graph, node)) {
    operands[1] = concat("checked_divisor(", operands[0], ", ", operands[1], ", ",
                         writer.add_check(id, "", " is divided by 0"), ")");
  }
  return concat("wrapped<", type, ">(integers::", ir::info(node.op).name, "(", join(operands),
                "))");
}

std::string routine_element(ModuleWriter& writer, Id id) {
  const ir::Graph& graph = writer.plan().graph;
  const Node& node = graph[id];
  const Attributes& at = node.attributes;
  if (node.op == Op::full)
    return node.is_float() ? literal(static_cast<float>(at.fill))
                           : whole_literal(static_cast<Index>(at.fill));
  if (node.op == Op::arange) {
    return concat("integers::add(", whole_literal(at.start[0]), ", integers::mul(at.at[0], ",
                  whole_literal(at.stride[0]), "))");
  }
  if (node.op == Op::interpolate) return interpolation(writer, node);
  require(ir::first_indices(node.op) > 0, "CUDA has no kernel for ", ir::info(node.op).name);
  const Id x = node.operands[0];
  if (node.op == Op::index_put) return writer.tensor(x) + "::load(args, at)";
  const ir::Indexing indexing(graph, node);
  const std::string tensor = indexed_tensor(writer, indexing, x);
  return concat(tensor, "::load(args, at, ", picked_offset(writer, id, indexing, x), ")");
}

bool goes_along_axis(const Node& node) {
  if (node.kind() == Kind::reduce) return !node.is_float();
  return node.op == Op::cumsum || node.op == Op::cumprod || node.op == Op::prod ||
         node.op == Op::argmax || node.op == Op::argmin;
}

KernelText write_along_axis(ModuleWriter& writer, Id id, const std::string& finish) {
  const Node& node = writer.plan().graph[id];
  const Node& x = writer.plan().graph[node.operands[0]];
  const Op op = node.op;
  const Index axis = node.attributes.axes[0];
  Shape lines = x.shape;
  const Index extent = std::exchange(lines[axis], 1);
  const bool gives_place = op == Op::argmax || op == Op::argmin;
  const std::string state = gives_place || op == Op::max || op == Op::min
                                ? concat("Best<", element_type(x.dtype), ", ", std::boolalpha,
                                         op == Op::argmax || op == Op::max, ", ", gives_place, ">")
                                : concat("Running<", element_type(x.dtype), ", ", std::boolalpha,
                                         op == Op::prod || op == Op::cumprod, ">");
  const bool scans = op == Op::cumsum || op == Op::cumprod;
  const bool is_innermost = element_count(Shape(lines.begin() + axis, lines.end())) == 1;
  const int team = !scans && is_innermost && extent >= kWarp ? kWarp : 1;
  return {
      {.entry = concat("generic_", ir::info(op).name),
       .blocks = blocks_for(element_count(lines) * team)},
      concat(scans ? "  scan<" : "  reduce_lines<", state, ", ", writer.tensor(node.operands[0]),
             ", ", box_type(lines), ", ", axis, ", ", extent, scans ? "" : concat(", ", team),
             ">(args, [&](const auto& at, auto result) {\n", finish, "  });\n")};
}

KernelText write_put(ModuleWriter& writer, Id id) {
  const ir::Graph& graph = writer.plan().graph;
  const Node& node = graph[id];
  const ir::Indexing indexing(graph, node);
  const Index after = node.rank() - indexing.axis_of(length(node.operands));
  Shape others = indexing.shape();
  Shape picks(others.size(), 1);
  std::swap_ranges(others.begin() + node.attributes.axes[0], others.end() - after,
                   picks.begin() + node.attributes.axes[0]);
  Shape strides = broadcast_strides(writer.plan(), node.operands[1]);
  strides.insert(strides.begin(), others.size() - strides.size(), 0);
  const std::string result = indexed_tensor(writer, indexing, id);
  std::string value = writer.tensor(node.operands[1], strides) + "::load(args, at)";
  if (node.attributes.accumulate)
    value = concat(node.is_float() ? "ops" : "integers", "::add(", result,
                   "::load(args, at, offset), ", value, ")");
  return {{.entry = "put", .blocks = blocks_for(element_count(others))},
          concat("  for_each_pick<", box_type(others), ", ", box_type(picks),
                 ">([&](const auto& at) {\n    const Long offset = ",
                 picked_offset(writer, id, indexing, id), ";\n    ", result, "::store(args, at, ",
                 value, ", offset);\n  });\n")};
}

}  // namespace tailfuse::cuda
