// What the Python package needs beyond the public API. Not installed, and free to change.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/interruption.h"  // For Ctrl-C.
#include "base/pool.h"          // For outputs, and to report its use.
#include "ir/graph.h"           // For tracing sizes.
#include "tailfuse/program.h"

namespace tailfuse::tooling {

struct NodeInfo {
  std::string op;
  std::string name;
  std::vector<int> operands;
  Shape shape;
  Dtype dtype = Dtype::float32;
  Attributes attributes;
  double value = 0;          // Of a constant.
  std::string distribution;  // Of a source, if its line gives one, with its two parameters.
  double a = 0;
  double b = 0;
  double flops = 0;
  std::int64_t offset = -1;  // Of a stored param, in the weights file.
};

std::vector<NodeInfo> nodes(const Graph& graph);
std::vector<NodeInfo> sources(const Graph& graph);  // Inputs and params, as a call takes them.
int node_count(const Graph& graph);
std::vector<int> output_ids(const Graph& graph);
Graph with_batch(const Graph& graph, std::int64_t batch);

const ir::Dimensions& dimensions(const Graph& graph);
// As Graph::dimensions, for several nodes at once.
std::vector<std::vector<std::string>> extent_names(const Graph& graph, const std::vector<int>& ids);
// With other example sizes. Unless it keeps its dimensions, its shapes are then fixed.
Graph at(const Graph& graph, const Shape& sizes, bool keeps_dimensions);
Graph settled(const ir::TracedGraph& graph);

// For a pass of training, as cpu::Training describes it.
Program compile_for_training(const Graph& graph, const Options& options, bool is_backward,
                             int saved_outputs);

// For just these sizes, or with these shapes of its inputs. It shares its rewrites with `program`,
// which does not keep it. Both throw if the graph does not take them.
Program at(const Program& program, const Shape& sizes);
Program for_inputs(const Program& program, const std::vector<Shape>& shapes);
std::vector<Shape> output_shapes(const Program& program);
// For how many shapes the plans of a graph of so many nodes are worth their memory.
std::size_t shapes_kept(int nodes);

std::string weights_file(const Graph& graph);  // "" if there is none.
void set_weights_file(Graph& graph, const std::string& name);
void name_result(Graph& graph, int id, const std::string& name);
void store_at(Graph& graph, int param, std::int64_t offset);
// Copies out each stored param, in their order, to the room that `room_for` gives for its node.
void read_weights(const Graph& graph, const std::string& graph_path,
                  const std::function<void*(int)>& room_for);

// The ops that users may apply, which map floats to floats or else do not, and the fewest operands
// that each takes.
std::map<std::string, int> ops(bool pointwise);

// The reference's pointwise op on whole arrays, each as long as `result`.
void reference_map(std::string_view op, const std::vector<std::span<const double>>& operands,
                   std::span<double> result);

// Elements of one output in float64, by row-major position.
std::vector<double> reference(const Graph& graph, const std::vector<TypedInput>& inputs, int output,
                              const Shape& positions);

// Program::run, or with a place for its result Program::profile, without a copy of each shape. It
// may change the strides of the inputs to others that mean the same.
void run(const Program& program, std::vector<TypedInput>& inputs, std::vector<TypedOutput> outputs,
         const RunOptions& options, Profile* profile = nullptr);

// Like Program::explain, for these strides. An input without data is taken to pass its guards.
std::string explain(const Program& program, const std::vector<TypedInput>& inputs,
                    const std::vector<TypedOutput>& outputs, int threads);

// Whether a source may lie at any address on the CPU, as weights do that are mapped from a file.
bool reads_unaligned(const Program& program, int source);

// As sleep_during, with `threads` as in RunOptions.
void while_asleep(int threads, const std::function<void()>& work);

struct MachineInfo {
  std::string kernels;
  std::vector<std::string> supported;
  int threads = 0;
  std::int64_t l1_bytes = 0;
  std::int64_t l2_bytes = 0;
};

MachineInfo machine();
double measure_peak();       // In FLOP/s, on the default threads.
double measure_bandwidth();  // Likewise, in bytes read and written in main memory each second.

}  // namespace tailfuse::tooling
