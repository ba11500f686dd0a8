#include "tailfuse/graph.h"

#include <utility>

#include "api/out_of_memory.h"
#include "ir/dimensions.h"
#include "ir/limits.h"
#include "ir/text_form.h"

namespace tailfuse {
namespace {

std::vector<Port> ports(const ir::Graph& graph, const std::vector<Id>& ids) {
  std::vector<Port> result;
  result.reserve(ids.size());
  for (const Id id : ids) result.push_back({graph.name(id), graph[id].shape});
  return result;
}

Value add_source(ir::Graph& graph, Op op, std::string name, Shape shape,
                 Dtype dtype = Dtype::float32) {
  return {graph.add_checked({.op = op,
                             .attributes = {.shape = std::move(shape), .dtype = dtype},
                             .name = std::move(name)})};
}

void require_names(const std::string& name, const Shape& shape,
                   const std::vector<std::string>& dimensions) {
  require(dimensions.size() == shape.size(), name, " has shape ", shape, " but ", dimensions.size(),
          " names for its axes");
}

}  // namespace

Graph::Graph() : graph_(std::make_unique<ir::Graph>()) {}
Graph::Graph(const Graph& other) : graph_(std::make_unique<ir::Graph>(*other.graph_)) {}
Graph::~Graph() = default;

Graph& Graph::operator=(const Graph& other) {
  if (this != &other) *graph_ = *other.graph_;
  return *this;
}

Graph Graph::parse(std::string_view text, std::string_view source) try {
  Graph graph;
  *graph.graph_ = ir::parse(text, source);
  return graph;
} catch (const std::bad_alloc&) {
  fail_for_memory("reading", text.size());
}

std::string Graph::text() const try {
  for (const Id id : graph_->sources()) {
    require((*graph_)[id].offset < 0 || !graph_->weights_file().empty(), (*graph_)[id].name,
            " is stored, but the graph names no weights file");
  }
  return ir::print(*graph_);
} catch (const std::bad_alloc&) {
  fail_for_memory("printing", *graph_);
}

Value Graph::input(std::string name, Shape shape) {
  return add_source(*graph_, Op::input, std::move(name), std::move(shape));
}

Value Graph::input(std::string name, Shape example, const std::vector<std::string>& dimensions) {
  require_names(name, example, dimensions);
  return typed_input(std::move(name), Dtype::float32, std::move(example), dimensions);
}

Value Graph::typed_input(std::string name, Dtype dtype, Shape example,
                         const std::vector<std::string>& dimensions) {
  if (!dimensions.empty()) require_names(name, example, dimensions);
  ir::Dimensions all = graph_->dimensions;
  Node node{
      .op = Op::input, .attributes = {.shape = example, .dtype = dtype}, .name = std::move(name)};
  for (int axis = 0; axis < length(dimensions); ++axis) {
    if (dimensions[axis].empty()) continue;
    int index = ir::find_dimension(all, dimensions[axis]);
    if (index < 0) index = ir::add_dimension(all, dimensions[axis], example[axis]);
    require(all.sizes[index] == example[axis], node.name, " has ", example[axis], " on axis ", axis,
            ", but the example of dimension ", dimensions[axis], " is ", all.sizes[index]);
    node.formulas.push_back({&Attributes::shape, axis, ir::Formula::dimension(index)});
  }
  const Id id = graph_->add_checked(std::move(node));
  graph_->dimensions = std::move(all);
  return {id};
}

Value Graph::param(std::string name, Shape shape) {
  return add_source(*graph_, Op::param, std::move(name), std::move(shape));
}

Value Graph::typed_param(std::string name, Dtype dtype, Shape shape) {
  return add_source(*graph_, Op::param, std::move(name), std::move(shape), dtype);
}

Value Graph::constant(double value) {
  return {graph_->add_checked({.op = Op::constant, .value = value})};
}

Value Graph::apply(std::string_view op, const std::vector<Value>& operands, Attributes attributes) {
  const std::optional<Op> found = ir::find_op(op);
  if (!found) fail("unknown op '", op, "'");
  Node node{.op = *found, .attributes = std::move(attributes)};
  for (const Value operand : operands) node.operands.push_back(operand.id);
  return {graph_->add_checked(std::move(node))};
}

void Graph::output(Value value) {
  require(length(graph_->outputs()) < ir::kMaxListEntries, "the graph exceeds the limit of ",
          ir::kMaxListEntries, " outputs");
  graph_->add_output(value.id);
}

Shape Graph::shape(Value value) const {
  graph_->check_id(value.id);
  return (*graph_)[value.id].shape;
}

Dtype Graph::dtype(Value value) const {
  graph_->check_id(value.id);
  return (*graph_)[value.id].dtype;
}

Dtype Graph::port_dtype(const Port& port) const {
  return (*graph_)[graph_->port_named(port.name)].dtype;
}

std::vector<std::string> Graph::dimensions(Value value) const {
  graph_->check_id(value.id);
  return ir::extent_names(*graph_, {value.id})[0];
}

std::vector<Port> Graph::inputs() const { return ports(*graph_, graph_->sources()); }
std::vector<Port> Graph::outputs() const { return ports(*graph_, graph_->outputs()); }

}  // namespace tailfuse
