#include "api/tooling.h"

#include "api/access.h"
#include "api/arguments.h"
#include "api/weights_file.h"
#include "base/cpu_info.h"
#include "base/parallel.h"
#include "cpu/dispatch.h"
#include "ir/dimensions.h"
#include "ir/traced.h"
#include "reference/reference.h"

namespace tailfuse::tooling {

namespace {

NodeInfo described(const ir::Graph& ir, Id id) {
  const Node& node = ir[id];
  return {.op = std::string(ir::info(node.op).name),
          .name = ir.name(id),
          .operands = node.operands,
          .shape = node.shape,
          .dtype = node.dtype,
          .attributes = node.attributes,
          .value = node.value,
          .distribution = node.draw.distribution,
          .a = node.draw.a,
          .b = node.draw.b,
          .flops = ir::flops(ir, node),
          .offset = node.offset};
}

}  // namespace

std::vector<NodeInfo> nodes(const Graph& graph) {
  const ir::Graph& ir = Access::ir(graph);
  std::vector<NodeInfo> result;
  result.reserve(ir.size());
  for (Id id = 0; id < ir.size(); ++id) result.push_back(described(ir, id));
  return result;
}

std::vector<NodeInfo> sources(const Graph& graph) {
  const ir::Graph& ir = Access::ir(graph);
  std::vector<NodeInfo> result;
  result.reserve(ir.sources().size());
  for (const Id id : ir.sources()) result.push_back(described(ir, id));
  return result;
}

int node_count(const Graph& graph) { return Access::ir(graph).size(); }

std::vector<int> output_ids(const Graph& graph) { return Access::ir(graph).outputs(); }

Graph with_batch(const Graph& graph, std::int64_t batch) {
  Graph result;
  Access::ir(result) = ir::with_batch(Access::ir(graph), batch);
  return result;
}

const ir::Dimensions& dimensions(const Graph& graph) { return Access::ir(graph).dimensions; }

std::vector<std::vector<std::string>> extent_names(const Graph& graph,
                                                   const std::vector<int>& ids) {
  for (const int id : ids) Access::ir(graph).check_id(id);
  return ir::extent_names(Access::ir(graph), ids);
}

Graph at(const Graph& graph, const Shape& sizes, bool keeps_dimensions) {
  require(sizes.size() == dimensions(graph).sizes.size(), "the graph has ",
          dimensions(graph).sizes.size(), " dimensions, not ", sizes.size());
  Graph result;
  ir::Graph& own = Access::ir(result) = ir::checked_at(Access::ir(graph), sizes);
  if (!keeps_dimensions) own.drop_dimensions();
  return result;
}

Program compile_for_training(const Graph& graph, const Options& options, bool is_backward,
                             int saved_outputs) {
  require(saved_outputs >= 0 && saved_outputs <= length(output_ids(graph)), "the graph has no ",
          saved_outputs, " outputs");
  return Access::compile(graph, options, {}, {.training = {is_backward, saved_outputs}});
}

Graph settled(const ir::TracedGraph& graph) {
  Graph result;
  Access::ir(result) = ir::settled(graph);
  return result;
}

Program at(const Program& program, const Shape& sizes) { return Access::at(program, sizes); }

Program for_inputs(const Program& program, const std::vector<Shape>& shapes) {
  const ir::Graph& graph = Access::ir(program);
  require_count("input", graph.sources().size(), shapes.size());
  Program bound =
      at(program, ir::sizes_from(graph, [&](int i) -> const Shape& { return shapes[i]; }));
  check_input_shapes(graph, Access::ends(bound), shapes);
  return bound;
}

std::vector<Shape> output_shapes(const Program& program) {
  return Access::ends(program).output_shapes();
}

std::size_t shapes_kept(int nodes) { return std::clamp(2048 / std::max(nodes, 1), 10, 64); }

std::string weights_file(const Graph& graph) { return Access::ir(graph).weights_file(); }

void set_weights_file(Graph& graph, const std::string& name) {
  Access::ir(graph).set_weights_file(name);
}

void name_result(Graph& graph, int id, const std::string& name) {
  Access::ir(graph).rename(id, name);
}

void store_at(Graph& graph, int param, std::int64_t offset) {
  Access::ir(graph).store_at(param, offset);
}

void read_weights(const Graph& graph, const std::string& graph_path,
                  const std::function<void*(int)>& room_for) {
  const ir::Graph& ir = Access::ir(graph);
  const WeightsFile file(ir, graph_path);
  for (const Id id : ir.sources()) {
    if (ir[id].offset >= 0) file.read(ir[id], id, room_for(id));
  }
}

std::map<std::string, int> ops(bool pointwise) {
  std::map<std::string, int> result;
  for (const ir::OpInfo& row : ir::all_ops()) {
    if (ir::find_op(row.name) && row.maps_floats() == pointwise)
      result.emplace(row.name, row.min_operands);
  }
  return result;
}

void reference_map(std::string_view op, const std::vector<std::span<const double>>& operands,
                   std::span<double> result) {
  const std::optional<Op> found = ir::find_op(op);
  if (!found) fail("unknown op '", op, "'");
  const int count = ir::info(*found).min_operands;
  require(length(operands) == count &&
              std::ranges::all_of(operands, [&](auto x) { return x.size() == result.size(); }),
          op, " takes ", count, " operands of ", result.size(), " elements");
  const auto at = [&](int operand, std::size_t i) {
    return operand < count ? operands[operand][i] : 0;
  };
  for (std::size_t i = 0; i < result.size(); ++i)
    result[i] = reference::pointwise(*found, at(0, i), at(1, i), at(2, i));
}

std::vector<double> reference(const Graph& graph, const std::vector<TypedInput>& inputs, int output,
                              const Shape& positions) {
  const ir::Graph& ir = Access::ir(graph);
  require(output >= 0 && output < length(ir.outputs()), "the graph has no output ", output);
  const Id id = ir.outputs()[output];
  reference::Evaluator evaluator(ir, checked_inputs(ir, ir::Ends(ir), inputs));
  std::vector<double> values;
  values.reserve(positions.size());
  for (const Index position : positions) {
    require(position >= 0 && position < element_count(ir[id].shape), "position ", position,
            " is outside shape ", ir[id].shape);
    values.push_back(evaluator.at(id, position));
  }
  return values;
}

void while_asleep(int threads, const std::function<void()>& work) {
  sleep_during(thread_count(threads), work);
}

MachineInfo machine() {
  MachineInfo info{.kernels = cpu::best_kernels().name,
                   .supported = {},
                   .threads = thread_count(0),
                   .l1_bytes = cpu_info().l1_bytes,
                   .l2_bytes = cpu_info().l2_bytes};
  for (const cpu::Kernels* kernels : cpu::supported_kernels())
    info.supported.emplace_back(kernels->name);
  return info;
}

double measure_peak() { return cpu::measure_peak(cpu::best_kernels(), thread_count(0)); }

double measure_bandwidth() { return cpu::measure_bandwidth(cpu::best_kernels(), thread_count(0)); }

}  // namespace tailfuse::tooling
