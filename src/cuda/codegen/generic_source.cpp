#include "cuda/codegen/sources.h"

#include <map>
#include <utility>

#include "cuda/codegen/typed_source.h"
#include "ir/index_map.h"

namespace tailfuse::cuda {
namespace {

class GenericWriter {
 public:
  GenericWriter(const plan::Plan& plan, const Stage& stage, const Policy& policy)
      : writer_(plan, policy, {"depthwise.h", "reduction.h", "typed.h"}),
        graph_(plan.graph),
        stage_(stage) {}

  Module write() && {
    const Id first = stage_.seed;
    const Node& node = graph_[first];
    if (node.kind() == Kind::map || node.op == Op::cast) join_axes();
    for (const Step& step : stage_.steps) {
      if (computes(step)) define(step.node, expression(step.node));
    }
    // Stores come last: an output may take the place of an input.
    std::string stores;
    for (const Step& step : stage_.steps) {
      if (step.stored)
        stores +=
            concat("    ", tensor(step.node), "::store(args, at, ", names_[step.node], ");\n");
    }
    if (joined_) {
      add_map(stores);
      return std::move(writer_).finish();
    }
    body_ += stores;
    if (goes_along_axis(node)) {
      add(write_along_axis(writer_, first, body_));
    } else if (node.kind() == Kind::reduce) {
      const Shape& input = graph_[node.operands[0]].shape;
      for (const KernelText& each : write_reduction(writer_, first, input, term(first), body_))
        add(each);
    } else if (has_strips(node)) {
      add_strips(node);
    } else {
      writer_.add_kernel({.entry = concat("generic_", ir::info(node.op).name),
                          .blocks = blocks_for(element_count(node.shape))},
                         concat("  for_each_point<", box_type(node.shape),
                                ">([&](const auto& at) {\n", body_, "  });\n"));
    }
    if (node.op == Op::index_put) add(write_put(writer_, first));
    return std::move(writer_).finish();
  }

 private:
  void add(const KernelText& kernel) { writer_.add_kernel(kernel.launch, kernel.body); }

  // Points follow the memory of the first result. An axis joins the one before where all tensors
  // allow it, which saves a division for each element.
  void join_axes() {
    const Shape& shape = graph_[stage_.seed].shape;
    const Shape order = strides_of(std::ranges::find_if(stage_.steps, &Step::stored)->node);
    Shape axes;
    for (int axis = 0; axis < length(shape); ++axis) {
      if (shape[axis] > 1) axes.push_back(axis);
    }
    std::ranges::stable_sort(axes, std::greater(), [&](Index axis) { return order[axis]; });
    Joined& joined = joined_.emplace();
    for (const Index axis : axes) {
      const auto runs_on = [&](const Step& step) {
        if (computes(step) && !step.stored) return true;
        const Shape strides = strides_of(step.node);
        return strides[joined.axes.back()] == strides[axis] * shape[axis];
      };
      if (!joined.axes.empty() && std::ranges::all_of(stage_.steps, runs_on)) {
        joined.axes.back() = axis;
        joined.extents.back() *= shape[axis];
      } else {
        joined.axes.push_back(axis);
        joined.extents.push_back(shape[axis]);
      }
    }
  }

  // A scalar has none of its own.
  Shape strides_of(Id id) const {
    return graph_[id].rank() == 0 ? Shape(graph_[stage_.seed].rank())
                                  : broadcast_strides(writer_.plan(), id);
  }

  std::string tensor(Id id) {
    if (!joined_) return writer_.tensor(id);
    const Shape all = strides_of(id);
    Shape strides;
    for (const Index axis : joined_->axes) strides.push_back(all[axis]);
    return writer_.tensor(id, strides);
  }

  void add_map(const std::string& stores) {
    constexpr Index kFullGrid = 1 << 18;  // Threads. A smaller tensor is better spread out.
    const Node& node = graph_[stage_.seed];
    const Index count = element_count(node.shape);
    const Index most = has_16_bits(graph_[stage_.steps[0].node].dtype) ? 8 : 4;
    const Index batch = std::clamp<Index>(count / kFullGrid, 1, most);
    writer_.add_kernel({.entry = node.op == Op::cast ? "generic_cast" : "map",
                        .blocks = blocks_for(ceil_div(count, batch))},
                       concat("  map_points<", box_type(joined_.value().extents), ", ", batch,
                              ">([&](const auto& at) {\n", body_, "    return [=, &args] {\n",
                              stores, "    };\n  });\n"));
  }

  // The depthwise kernel unrolls a plane's taps, and keeps its coordinates in an int.
  bool has_strips(const Node& node) const {
    if (!is_depthwise(graph_, node)) return false;
    const Convolution conv = describe_convolution(writer_.plan(), node);
    const auto is_modest = [](const Slide& slide) {
      return slide.kernel * slide.dilation <= 64 && slide.stride <= 4 &&
             std::max(slide.input, slide.padding) < 1 << 28;
    };
    return conv.h.kernel * conv.width.kernel <= 128 && is_modest(conv.h) && is_modest(conv.width) &&
           node.shape[1] < 1 << 28;
  }

  void add_strips(const Node& node) {
    const Convolution conv = writer_.convolution(node);
    const Index most = conv.h.kernel * conv.width.kernel * conv.h.dilation > 49 ? 4 : 8;
    const Index strips = ceil_div(conv.h.output, most);
    const bool channels_last = conv.x.stride.c == 1;
    writer_.add_kernel({.entry = "depthwise",
                        .blocks = blocks_for(element_count(node.shape) / conv.h.output * strips)},
                       concat("  convolve_depthwise<", literal(conv), ", ", node.rank(), ", ",
                              ceil_div(conv.h.output, strips), ", ", std::boolalpha, channels_last,
                              ">(args, [&](const Point<", node.rank(), ">& at, Real result) {\n",
                              body_, "  });\n"));
  }

  std::string rounding(const Node& node) const {
    return literal(rounding_of(graph_, node, writer_.policy()));
  }

  void define(Id id, const std::string& value) {
    const std::string& name = names_[id] = concat('v', names_.size());
    body_ += concat(graph_[id].is_float() ? "    const Real " : "    const Long ", name, " = ",
                    value, ";\n");
  }

  std::string load(Id id) { return concat(tensor(id), "::load(args, at)"); }

  std::string operand(Id id) {
    if (graph_[id].op == Op::constant) return literal(static_cast<float>(graph_[id].value));
    if (!names_.contains(id)) define(id, load(id));
    return names_[id];
  }

  std::string expression(Id id) {
    const Node& node = graph_[id];
    if (node.kind() == Kind::reduce || goes_along_axis(node)) return "result";
    if (node.kind() == Kind::routine && node.op != Op::cast) return routine_element(writer_, id);
    if (node.op == Op::span_sum) return span_sum(node);
    if (node.kind() == Kind::gather) return gather(node);
    if (node.kind() == Kind::window) return window(node);
    if (node.kind() == Kind::contraction) return contraction(node);
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    for (const Id each : node.operands) operands.push_back(operand(each));
    return node.is_float() && node.op != Op::cast ? writer_.map(id, operands)
                                                  : typed_elementwise(writer_, id, operands);
  }

  std::string term(Id id) {
    const Node& node = graph_[id];
    const std::string x = load(node.operands[0]);
    if (node.operands.size() == 1) return x + ".value";
    return concat(node.op == Op::centred_variance ? "squared_distance(" : "exp_about(", x, ", ",
                  load_centre(writer_, id), ")");
  }

  std::string window(const Node& node) {
    const auto [d, h, w] = slides(graph_, node, std::min(node.rank(), 3));
    const std::string geometry = concat(writer_.tensor(node.operands[0]), ", ", literal(d), ", ",
                                        literal(h), ", ", literal(w), ">(args, at)");
    if (ir::is_adaptive(node.op)) {
      return concat("adaptive_pool<", reducer_type(node.op), ", ", std::boolalpha,
                    node.op == Op::adaptive_avg_pool, ", ", geometry);
    }
    const char* divisor = node.op != Op::avg_pool             ? "one"
                          : node.attributes.count_include_pad ? "taps_with_padding"
                                                              : "taps_inside";
    return concat("pool<", reducer_type(node.op), ", Divisor::", divisor, ", ", geometry);
  }

  std::string gather(const Node& node) {
    std::vector<std::string> axes;
    for (int axis = 0; axis < node.rank(); ++axis) {
      const ir::IndexMap map = ir::index_map(graph_, node, axis);
      axes.push_back(concat("Gathered{", map.input, ", ", map.output, ", ", map.before, "}"));
    }
    return concat("gather<Gather::", ir::info(node.op).name, ", ", writer_.tensor(node.operands[0]),
                  ", ", join(axes), ">(args, at, ",
                  literal(static_cast<float>(node.attributes.fill)), ")");
  }

  std::string span_sum(const Node& node) {
    const Attributes& at = node.attributes;
    const std::string span = concat(">(at.at[", at.axes[0], "])");
    return concat("span_sum<", writer_.tensor(node.operands[0]), ", ", at.axes[0], ", ",
                  at.stride[0], ">(args, at, entry<", join(at.padding), span, ", entry<",
                  join(at.window), span, ")");
  }

  std::string contraction(const Node& node) {
    std::string product =
        node.op == Op::linear || node.op == Op::matmul ? dot(node) : convolution(node);
    if (node.operands.size() < 3) return product;
    return concat(product, " + ", along_channels(node, node.operands[2]), "::load(args, at)");
  }

  // The tensor whose first axis follows the contraction's channels.
  std::string along_channels(const Node& node, Id id) {
    Shape strides(node.rank());
    strides[TileAxes(node).channel_axis()] = broadcast_strides(writer_.plan(), id)[0];
    return writer_.tensor(id, strides);
  }

  // Where the terms start that meet at a point of the result, and how far apart they are.
  std::string terms_along(Id id, int axis_from_end) {
    Shape strides = broadcast_strides(writer_.plan(), id);
    const Index stride = std::exchange(strides.end()[-axis_from_end], 0);
    return concat(writer_.tensor(id, strides), "::address(args, at), ", stride);
  }

  std::string dot(const Node& node) {
    const Id x = node.operands[0];
    const Id w = node.operands[1];
    const std::string rows = terms_along(x, 1);
    const std::string columns = node.op == Op::matmul
                                    ? terms_along(w, 2)
                                    : concat(along_channels(node, w), "::address(args, at), ",
                                             broadcast_strides(writer_.plan(), w)[1]);
    return concat("Real(static_cast<float>(dot<", rounding(node), ">(", rows, ", ", columns, ", ",
                  graph_[x].shape.back(), ")))");
  }

  std::string convolution(const Node& node) {
    if (has_strips(node)) return "result";
    return concat("convolve<", literal(writer_.convolution(node)), ", ", rounding(node),
                  ">(args, at)");
  }

  // The axes that a stage of maps walks: the last of each run of joined ones, and the run's extent.
  struct Joined {
    Shape axes, extents;
  };

  ModuleWriter writer_;
  const ir::Graph& graph_;
  const Stage& stage_;
  std::optional<Joined> joined_;
  std::map<Id, std::string> names_;
  std::string body_;
};

}  // namespace

Module generic_module(const plan::Plan& plan, const Stage& stage, const Policy& policy) {
  return GenericWriter(plan, stage, policy).write();
}

Module guard_module(const plan::Plan& plan, const rewrite::Result& rewritten,
                    const Policy& policy) {
  ModuleWriter writer(plan, policy, {"generic.h"});
  const std::string gates = concat("slot<int>(args, ", writer.add_scratch(kGateBytes), ")");
  std::string body = "  set_gates(" + gates;
  for (const rewrite::Guard& guard : rewritten.guards) {
    const Id id = plan.graph.sources()[guard.source];
    Shape shape = plan.graph[id].shape;
    Shape strides = broadcast_strides(plan, id);
    shape.push_back(1);  // A scalar needs an axis.
    strides.push_back(0);
    const rewrite::Interval interval = rewrite::interval_of(guard.condition);
    body += concat(",\n    guard_holds<", box_type(shape), ", ", writer.tensor(id, strides),
                   ">(args, ", literal(interval.lowest), ", ", literal(interval.highest), ")");
  }
  writer.add_kernel({.entry = "guard", .threads = kWarp}, body + ");\n");
  if (rewritten.probed)
    writer.add_kernel({.entry = "probe", .threads = kWarp},
                      concat("  follow_probe(", gates, ");\n"));
  return std::move(writer).finish();
}

std::string load_centre(ModuleWriter& writer, Id id) {
  return writer.tensor(writer.plan().graph[id].operands[1]) + "::load(args, at)";
}

std::vector<KernelText> write_reduction(ModuleWriter& writer, Id id, const Shape& input,
                                        const std::string& term, const std::string& finish) {
  constexpr Index kThreadsWanted = 1 << 18;
  constexpr Index kLeastTermsPerThread = 16;
  const ir::Graph& graph = writer.plan().graph;
  const Node& node = graph[id];
  const Grouping grouping(node, input);
  const auto& [results, terms, copies] = grouping;
  const Index count = element_count(results);
  // Lanes lie along the last axis that has any length, so that they read neighbours.
  const int team = grouping.has_adjacent_terms() && element_count(terms) >= kWarp / 2 ? kWarp : 1;
  const Index parts = std::clamp<Index>(
      std::min(kThreadsWanted / (count * team), element_count(terms) / team / kLeastTermsPerThread),
      1, 4096);
  const int parts_slot = parts > 1 ? writer.add_scratch(count * parts * Index{sizeof(double)}) : 0;

  const std::string point = concat("const Point<", node.rank(), ">& at");
  const std::string start =
      concat("  using Whole = Reduction<", reducer_type(node.op), ", ", box_type(results), ", ",
             box_type(terms), ", ", team, ", ", parts, ", ", parts_slot, ">;\n",
             "  const auto term = [&](", point, ") { return ", term, "; };\n");
  const std::string name(ir::info(node.op).name);
  std::vector<KernelText> kernels;
  if (parts > 1) {
    kernels.push_back({{.entry = name + "_parts", .blocks = blocks_for(count * parts * team)},
                       start + "  Whole::reduce_parts(args, term);\n"});
  }
  const bool averages = node.op == Op::mean || node.op == Op::centred_variance;
  const Index divisor = averages ? element_count(graph[node.operands[0]].shape) / count : 1;
  kernels.push_back({{.entry = name, .blocks = blocks_for(count * (parts > 1 ? kWarp : team))},
                     concat(start, "  Whole::run<", copies, ">(args, 1.0 / ", divisor,
                            ", term, [&](", point, ", Real result) {\n", finish, "  });\n")});
  return kernels;
}

}  // namespace tailfuse::cuda
