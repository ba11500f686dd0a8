#include "cuda/codegen/tail_source.h"

#include <utility>

#include "cuda/codegen/sources.h"
#include "cuda/schedule/schedule.h"
#include "cuda/schedule/storage.h"

namespace tailfuse::cuda {

namespace {

// `reduction` is an expression of `x`. See kernels/tail.h.
std::string through(const std::string& value, const std::string& reduction) {
  return concat("through(", value, ", [&](const auto& x) { return ", reduction, "; })");
}

}  // namespace

TailWriter::TailWriter(ModuleWriter& writer, const Tiling& tiling)
    : writer_(writer),
      graph_(writer.plan().graph),
      tiling_(tiling),
      axes_(graph_[tiling.tail.stage.seed]) {
  layout_name(tiling.layout);
  const std::string shift = tiling.pipe.alternate ? write_shift() : "";
  for (const Step& step : tiling.tail.stage.steps) {
    if (computes(step) && std::ranges::count(absorbed_, step.node) == 0) write_step(step);
  }
  writer.declare(concat("\nstruct Tail {\n", shift,
                        "  template <class Value>\n  static TAILFUSE_INLINE void run("
                        "const Arguments& args, const Place& place, const Value& product) {\n",
                        body_, "  }\n};\n"));
}

// A convolution's bias, and the addends after it that vary with the channel alone, are added up
// once for each block.
std::string TailWriter::write_shift() {
  const std::vector<Step>& steps = tiling_.tail.stage.steps;
  shifted_ = tiling_.tail.stage.seed;
  const Held& held = tiling_.tail.held.at(shifted_);
  std::string sum = graph_[shifted_].operands.size() < 3 ? literal(0.0f) : bias(shifted_);
  for (const Step& step : steps) {
    const Node& node = graph_[step.node];
    if (!computes(step) || (node.op != Op::add && node.op != Op::sub) || reads_of(shifted_) != 1)
      continue;
    const int own = node.op == Op::add && node.operands[1] == shifted_ ? 1 : 0;
    const Id addend = node.operands[1 - own];
    const Shape& shape = graph_[addend].shape;
    if (node.operands[own] != shifted_ || tiling_.tail.held.contains(addend) ||
        (!shape.empty() && element_count(shape) != shape[1]))
      continue;
    sum += concat(node.op == Op::add ? " + " : " - ", operand(addend, held));
    absorbed_.push_back(std::exchange(shifted_, step.node));
  }
  return concat(
      "  static TAILFUSE_INLINE PerChannel shift(const Arguments& args, const Place& place) {\n",
      std::exchange(body_, {}), "    return PerChannel([&](Slot s) { return ", sum, "; });\n  }\n");
}

void TailWriter::write_step(const Step& step) {
  const Id id = step.node;
  const Node& node = graph_[id];
  if (step.open) {
    if (node.kind() == Kind::reduce) open_reduction(id);
    return;
  }
  if (id == shifted_) {
    names_[id] = "product";
  } else if (ir::rounds_to_16_bits(node.op) && step.stored && reads_of(id) == 1) {
    names_[id] = names_.at(node.operands[0]);  // The store rounds.
  } else if (node.kind() == Kind::contraction) {
    names_[id] =
        define(pointwise(id, node.operands.size() < 3 ? "product(s)" : "product(s) + " + bias(id)));
  } else {
    names_[id] = define(node.kind() == Kind::map      ? map(id)
                        : node.kind() == Kind::window ? window(id)
                                                      : closed_reduction(id));
  }
  if (!step.stored) return;
  const View view =
      writer_.bound(axes_.view(node.shape, broadcast_strides(writer_.plan(), id)).value(), id);
  body_ += concat("    store<", layout_name(tiling_.tail.held.at(id).layout), ", ", literal(view),
                  ">(args, place, ", names_[id], ");\n");
}

std::string TailWriter::layout_name(const Layout& layout) {
  const auto number = std::ranges::find(layouts_, layout) - layouts_.begin();
  std::string name = concat("kLayout", number);
  if (number == length(layouts_)) {
    layouts_.push_back(layout);
    writer_.declare(concat("constexpr Layout ", name, " = ", literal(layout), ";"));
  }
  return name;
}

std::string TailWriter::define(const std::string& value) {
  std::string name = concat('v', values_++);
  body_ += concat("    const auto ", name, " = ", value, ";\n");
  return name;
}

std::string TailWriter::operand(Id id, const Held& user) {
  const Node& node = graph_[id];
  if (node.op == Op::constant) return literal(static_cast<float>(node.value));
  if (names_.contains(id)) return names_[id] + "(s)";
  return load(id, node.shape, broadcast_strides(writer_.plan(), id), user);
}

std::string TailWriter::load(Id id, const Shape& shape, const Shape& strides, const Held& user) {
  View view = axes_.view(shape, strides).value();
  view.slot = writer_.slot_of(id);
  view.format = format_of(writer_.plan(), id);
  const Layout& layout = user.layout;
  const auto bound = [&](Long extent, Long stride, Long covered) {
    return stride == 0 || (covered <= extent && !layout.wraps()) ? 0 : extent;
  };
  const Pipeline& pipe = tiling_.pipe;
  const Axes& tiles = tiling_.tail.tiles;
  const Index rows = Index{kTileRows} * (pipe.alternate ? 1 : pipe.consumers);
  // Each phase gets as many tiles as any other, so they may reach further than `tiles` says.
  const Index spare = std::max(length(tiling_.phases) - 1, 0);
  view.extent = {bound(view.extent.n, view.stride.n, tiles.n),
                 bound(view.extent.c, view.stride.c, round_up(layout.extent.c, rows)),
                 bound(view.extent.d, view.stride.d, (tiles.d + spare) * layout.depth),
                 bound(view.extent.h, view.stride.h, (tiles.h + spare) * layout.rows),
                 bound(view.extent.w, view.stride.w, tiles.w * layout.columns())};
  std::string call = concat("load<", layout_name(layout), ", ", literal(view), ">(args, place, s)");
  if ((view.stride.d | view.stride.h | view.stride.w | (layout.wraps() ? view.stride.n : 0)) != 0)
    return call;
  return define(concat("PerChannel([&](Slot s) { return ", call, "; })")) + "(s)";
}

Index TailWriter::reads_of(Id id) const {
  Index reads = 0;
  for (const Step& step : tiling_.tail.stage.steps) {
    if (step.node == id && step.stored) ++reads;
    if (!computes(step)) continue;
    const Node& user = graph_[step.node];
    reads += std::ranges::count(user.operands, id) * (user.kind() == Kind::reduce ? 2 : 1);
  }
  return reads;
}

// A value that one op reads once is worked out on demand. Any other is held.
std::string TailWriter::pointwise(Id id, const std::string& formula) {
  const Held& held = tiling_.tail.held.at(id);
  std::string lambda = concat("[&](Slot s) { return ", formula, "; }");
  if (reads_of(id) <= 1 && held.span == 1) return lambda;
  return concat("Fragment<", layout_name(held.layout), ", ", held.span, ">(", lambda, ")");
}

std::string TailWriter::bias(Id id) {
  const Node& node = graph_[id];
  Shape strides(node.rank());
  strides[axes_.channel_axis()] = broadcast_strides(writer_.plan(), node.operands[2])[0];
  return load(node.operands[2], node.shape, strides, tiling_.tail.held.at(id));
}

std::string TailWriter::map(Id id) {
  const Node& node = graph_[id];
  std::vector<std::string> operands;
  operands.reserve(node.operands.size());
  for (const Id each : node.operands) operands.push_back(operand(each, tiling_.tail.held.at(id)));
  if (node.op == Op::sub_mul && names_.contains(node.operands[0]) &&
      names_.contains(node.operands[1])) {
    return pointwise(id, concat("difference(", names_[node.operands[0]], ", ",
                                names_[node.operands[1]], ", s) * ", operands[2]));
  }
  return pointwise(id, writer_.map(id, operands));
}

// Whether it averages x * scale + shift, where only x changes from row to row.
bool TailWriter::pools_products(const Node& pool) const {
  const Node& node = graph_[pool.operands[0]];
  const auto is_same_in_all_rows = [&](Id id) {
    const Shape& shape = graph_[id].shape;
    const Axes extent = shape.empty() ? Axes{1, 1, 1, 1, 1} : axes_.extents(shape);
    return !names_.contains(id) && extent.d == 1 && extent.h == 1;
  };
  return pool.op == Op::avg_pool && node.op == Op::mul_add && reads_of(pool.operands[0]) == 1 &&
         names_.contains(node.operands[0]) && is_same_in_all_rows(node.operands[1]) &&
         is_same_in_all_rows(node.operands[2]);
}

std::string TailWriter::window(Id id) {
  const Node& node = graph_[id];
  const Held& from = tiling_.tail.held.at(node.operands[0]);
  const Index divisor = node.op == Op::avg_pool ? element_count(node.attributes.window) : 1;
  const std::string first = layout_name(from.layout);
  const std::string layouts = concat(first, ", ", layout_name(tiling_.tail.held.at(id).layout));
  if (pools_products(node)) {
    std::string call = concat("pool_products<", layouts, ">(");
    for (const Id each : graph_[node.operands[0]].operands)
      call += concat("[&](Slot s) { return ", operand(each, from), "; }, ");
    return concat(call, "1.0f / ", divisor, ")");
  }
  return through(names_.at(node.operands[0]), concat("pool_tile<", reducer_type(node.op), ", ",
                                                     layouts, ">(x, 1.0f / ", divisor, ")"));
}

std::string TailWriter::closed_reduction(Id id) {
  const Node& node = graph_[id];
  const Held& held = tiling_.tail.held.at(id);
  const std::string shape = concat(layout_name(held.layout), ", ", held.span);
  const std::string segment = define(concat("Segment<", shape, ", false>{place}"));
  const std::string& x = names_.at(node.operands[0]);
  const auto fragment = [&](const std::string& formula) {
    return concat("Fragment<", shape, ">([&](Slot s) { return ", segment, ".", formula, "; })");
  };
  if (node.op == Op::mean) return through(x, fragment("mean(x, s)"));
  if (node.op == Op::centred_variance) {
    return fragment(concat("sum_squares(", x, ", ", names_.at(node.operands[1]), ", s) * ", segment,
                           ".share()"));
  }
  if (node.op == Op::centred_sum_exp)
    return fragment(concat("sum_exps(", x, ", ", names_.at(node.operands[1]), ", s)"));
  return fragment(concat("template reduce<", reducer_type(node.op), ">(", x, ", s)"));
}

// A tile's part of a mean is its own mean. Other statistics are taken about the tile's own centre,
// which the reduction that they name as their centre has just worked out.
void TailWriter::open_reduction(Id id) {
  const Node& node = graph_[id];
  const Held& held = tiling_.tail.held.at(id);
  const Axes counts = tile_counts(held.layout);
  Partials partials{.node = id, .shape = held.domain};
  const Shape spatial = {counts.d, counts.h, counts.w};
  std::copy(spatial.end() - axes_.spatial(), spatial.end(), partials.shape.end() - axes_.spatial());
  partials.results = writer_.add_scratch(element_count(partials.shape) * Index{sizeof(float)});

  const std::string segment = define(
      concat("Segment<", layout_name(held.layout), ", ", held.layout.slots(), ", true>{place}"));
  const std::string& x = names_.at(node.operands[0]);
  std::string formula = concat("template reduce<", reducer_type(node.op), ">(", x, ", s)");
  if (node.op == Op::mean) formula = "mean(x, s)";
  if (node.operands.size() > 1) {
    partials.centres = std::ranges::find(partials_, node.operands[1], &Partials::node)->results;
    formula = concat(node.op == Op::centred_variance ? "sum_squares(" : "sum_exps(", x, ", ",
                     names_.at(node.operands[1]), ", s)");
  }
  const std::string reduced =
      concat("PerChannel([&](Slot s) { return ", segment, ".", formula, "; })");
  names_[id] = define(node.op == Op::mean ? through(x, reduced) : reduced);
  View view =
      axes_.view(partials.shape, broadcast_strides(partials.shape, dense_strides(partials.shape)))
          .value();
  view.slot = partials.results;
  body_ += concat("    store_partials<", literal(view), ">(args, place, ", names_[id], ");\n");
  partials_.push_back(std::move(partials));
}

// Statements that store the node, which is called `name`, and then the maps of it.
std::string TailWriter::store_merged(Id id, const std::string& name) {
  std::string text = concat("    ", writer_.tensor(id), "::store(args, at, ", name, ");\n");
  for (const Step& step : tiling_.tail.stage.steps) {
    const Node& node = graph_[step.node];
    if (!step.open || node.kind() != Kind::map || node.operands[0] != id) continue;
    std::vector<std::string> operands = {name};
    for (int i = 1; i < length(node.operands); ++i)
      operands.push_back(literal(static_cast<float>(graph_[node.operands[i]].value)));
    const std::string own = concat('v', values_++);
    text += concat("    const Real ", own, " = ", writer_.map(step.node, operands), ";\n");
    text += store_merged(step.node, own);
  }
  return text;
}

// Where one warp merges both a statistic and its centre, they share a launch.
void TailWriter::add_merges() {
  std::vector<KernelText> kernels;
  Id alone = -1;  // The latest reduction, if it took one kernel.
  for (const Partials& partials : partials_) {
    const Id id = partials.node;
    const Op op = graph_[id].op;
    const auto load_from = [&](int slot) {
      return tensor_type(slot, dense_strides(partials.shape)) + "::load(args, at)";
    };
    const std::string elements =
        concat("tile_elements<", layout_name(tiling_.tail.held.at(id).layout), ", ",
               axes_.spatial(), ">(at)");
    std::string term = load_from(partials.results) + ".value";
    if (op == Op::mean) term += " * " + elements;
    if (partials.centres >= 0) {
      const std::string operands =
          concat(load_from(partials.results), ", ", load_from(partials.centres), ", ",
                 load_centre(writer_, id));
      term = op == Op::centred_variance ? concat("moved_squares(", operands, ", ", elements, ")")
                                        : concat("moved_exps(", operands, ")");
    }
    const std::vector<KernelText> own =
        write_reduction(writer_, id, partials.shape, term, store_merged(id, "result"));
    if (own.size() == 1 && partials.centres >= 0 && graph_[id].operands[1] == alone) {
      kernels.back().body += concat("  ptx::sync_warp();\n  {\n", own[0].body, "  }\n");
    } else {
      kernels.insert(kernels.end(), own.begin(), own.end());
    }
    alone = own.size() == 1 ? id : -1;
  }
  for (const auto& [launch, body] : kernels) writer_.add_kernel(launch, body);
}

}  // namespace tailfuse::cuda
