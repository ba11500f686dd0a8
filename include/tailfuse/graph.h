#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tailfuse/error.h"
#include "tailfuse/types.h"

namespace tailfuse {

namespace ir {
class Graph;
}

// A tensor inside the Graph that returned it.
struct Value {
  int id = -1;
};

// One input or output of a graph. Any dimensions have their example sizes in its shape.
struct Port {
  std::string name;
  Shape shape;
};

// A computation on tensors. Every method throws Error on bad arguments
// and leaves the graph as it was.
class Graph {
 public:
  Graph();
  Graph(const Graph& other);
  Graph& operator=(const Graph& other);
  ~Graph();

  // Reads the .tfg text form. Errors start with "<source>:<line>:".
  static Graph parse(std::string_view text, std::string_view source = "<graph>");
  std::string text() const;

  Value input(std::string name, Shape shape);
  // Each axis with a name may have any extent in a call, and `example` has one that works. An empty
  // name stands for a fixed extent. Axes of one name have the same.
  Value input(std::string name, Shape example, const std::vector<std::string>& dimensions);
  // An input that `freeze` may assume never changes.
  Value param(std::string name, Shape shape);
  // The same for any element type. With no dimensions, the shape is fixed.
  Value typed_input(std::string name, Dtype dtype, Shape example,
                    const std::vector<std::string>& dimensions = {});
  Value typed_param(std::string name, Dtype dtype, Shape shape);
  // A number, as an operand of a pointwise op.
  Value constant(double value);
  Value apply(std::string_view op, const std::vector<Value>& operands, Attributes attributes = {});
  void output(Value value);

  Shape shape(Value value) const;
  Dtype dtype(Value value) const;
  Dtype port_dtype(const Port& port) const;
  // For each axis, its dimension or a formula of dimensions, or "" where its extent is fixed.
  std::vector<std::string> dimensions(Value value) const;
  std::vector<Port> inputs() const;  // Inputs and params, in the order they were declared.
  std::vector<Port> outputs() const;

 private:
  friend struct Access;
  std::unique_ptr<ir::Graph> graph_;
};

}  // namespace tailfuse
