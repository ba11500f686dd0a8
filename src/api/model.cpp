#include "tailfuse/model.h"

#include <utility>

#include "api/access.h"
#include "api/tooling.h"
#include "base/input_file.h"
#include "ir/dimensions.h"
#include "ir/limits.h"

namespace tailfuse {
namespace {

Graph read_graph(const std::string& path) {
  const InputFile file(path);
  // One byte past the limit is enough for the parser to refuse it.
  std::string text(std::min<Index>(file.size(), ir::kMaxTextBytes + 1), '\0');
  file.read(0, length(text), text.data());
  return Graph::parse(text, path);
}

}  // namespace

struct Model::State {
  std::vector<Buffer> weights;
  Program program;
  std::vector<TypedInput> arguments;  // One for each source, with the stored ones filled in.
  std::vector<int> passed;            // Where the caller's inputs go among them.
  std::vector<Port> inputs;
  std::vector<Port> outputs;

  void require_inputs(std::size_t given) const {
    require(given == passed.size(), "the model has ", passed.size(),
            " inputs that are not stored, but ", given, " were given");
  }
};

Model Model::load(const std::string& path, const Options& options) {
  const Graph graph = read_graph(path);
  const ir::Graph& source = Access::ir(graph);
  // They are copies, as a mapping would turn a later change of the file into wrong results or a
  // crash.
  std::vector<Buffer> weights(source.size());
  const auto room_for = [&](Id id) {
    return (weights[id] = allocate(floats_for(element_count(source[id].shape), source[id].dtype)))
        .get();
  };
  if (!source.weights_file().empty()) tooling::read_weights(graph, path, room_for);

  // Freezing covers every param, so those that the caller may change become inputs.
  Graph frozen;
  Access::ir(frozen).dimensions = source.dimensions;
  std::vector<TypedInput> arguments;
  std::vector<int> passed;
  std::vector<Port> inputs;
  for (Id id = 0; id < source.size(); ++id) {
    Node node = source[id];
    if (node.offset >= 0) {
      arguments.emplace_back(weights[id].get(), node.dtype, node.shape);
    } else if (node.kind() == Kind::source) {
      if (!options.freeze) node.op = Op::input;
      passed.push_back(length(arguments));
      arguments.emplace_back();
      inputs.push_back({node.name, node.shape});
    }
    Access::ir(frozen).add(std::move(node));
  }
  for (const Id id : source.outputs()) frozen.output({id});
  Options freezing = options;
  freezing.freeze = true;

  Model model;
  model.state_ = std::make_shared<State>(State{.weights = std::move(weights),
                                               .program = compile(frozen, freezing),
                                               .arguments = std::move(arguments),
                                               .passed = std::move(passed),
                                               .inputs = std::move(inputs),
                                               .outputs = graph.outputs()});
  return model;
}

std::vector<Port> Model::inputs() const { return state_->inputs; }
std::vector<Port> Model::outputs() const { return state_->outputs; }

std::vector<std::string> Model::dimensions(const Port& port) const {
  const ir::Graph& graph = Access::ir(state_->program);
  return ir::extent_names(graph, {graph.port_named(port.name)})[0];
}

Dtype Model::port_dtype(const Port& port) const {
  const ir::Graph& graph = Access::ir(state_->program);
  return graph[graph.port_named(port.name)].dtype;
}

std::vector<Shape> Model::output_shapes(const std::vector<Shape>& inputs) const {
  state_->require_inputs(inputs.size());
  std::vector<Shape> all;
  for (const TypedInput& argument : state_->arguments) all.push_back(argument.shape);
  for (int i = 0; i < length(inputs); ++i) all[state_->passed[i]] = inputs[i];
  return state_->program.output_shapes(all);
}

void Model::run(const std::vector<Input>& inputs, const std::vector<Output>& outputs,
                int threads) const {
  run_typed(typed(inputs), typed(outputs), threads);
}

void Model::run_typed(const std::vector<TypedInput>& inputs,
                      const std::vector<TypedOutput>& outputs, int threads) const {
  state_->require_inputs(inputs.size());
  std::vector<TypedInput> arguments = state_->arguments;
  for (int i = 0; i < length(inputs); ++i) arguments[state_->passed[i]] = inputs[i];
  state_->program.run_typed(arguments, outputs, {.threads = threads});
}

std::string Model::explain() const { return state_->program.explain(); }

}  // namespace tailfuse
