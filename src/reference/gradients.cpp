// The ops that only a backward pass has.
#include <cmath>

#include "reference/reference.h"

namespace tailfuse::reference {
namespace {

// Sets the spatial indices that a tap of an output reads. Returns false if they lie in the padding.
bool find_input(const Attributes& at, const Shape& output, const Shape& tap, const Shape& shape,
                Shape& input) {
  for (int i = 0; i < length(tap); ++i) {
    input[2 + i] = output[2 + i] * at.stride[i] - at.padding[i] + tap[i] * at.dilation[i];
    if (input[2 + i] < 0 || input[2 + i] >= shape[2 + i]) return false;
  }
  return true;
}

}  // namespace

double Evaluator::weight_gradient(const Node& node, const Shape& index) {
  const Shape tap(index.begin() + 2, index.end());
  Shape places = graph_[node.operands[1]].shape;
  places[1] = 1;
  Shape place(places.size());
  double total = 0;
  do {
    Shape output = place;
    Shape input = place;
    output[1] = index[0];
    input[1] = index[0] / (node.shape[0] / node.attributes.groups) * node.shape[1] + index[1];
    if (find_input(node.attributes, output, tap, graph_[node.operands[0]].shape, input))
      total += read(node.operands[0], input) * read(node.operands[1], output);
  } while (advance(place, places));
  return total;
}

double Evaluator::max_pool_gradient(const Node& node, const Shape& index) {
  Shape windows = graph_[node.operands[1]].shape;
  windows[0] = windows[1] = 1;
  Shape window(windows.size());
  double total = 0;
  do {
    Shape tap(node.attributes.window.size());
    Shape input = index;
    Shape winner;
    double largest = 0;
    do {
      if (!find_input(node.attributes, window, tap, node.shape, input)) continue;
      const double value = read(node.operands[0], input);
      if (winner.empty() || value > largest || std::isnan(value))
        std::tie(winner, largest) = std::pair(input, value);
    } while (advance(tap, node.attributes.window));
    Shape output = window;
    std::copy_n(index.begin(), 2, output.begin());
    if (winner == index) total += read(node.operands[1], output);
  } while (advance(window, windows));
  return total;
}

}  // namespace tailfuse::reference
