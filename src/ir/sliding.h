// The index arithmetic of one axis of a convolution or a pool.
#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

struct Range {
  Index begin = 0;
  Index end = 0;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  void widen(Range more) {
    if (more.empty()) return;
    *this = empty() ? more : Range{std::min(begin, more.begin), std::max(end, more.end)};
  }
  bool operator==(const Range&) const = default;
};

// The taps of one output index that land inside the input. Tap j of them is kernel element
// first + j * tap_step(), and reads input index input + j * input_step().
struct Taps {
  Index first = 0;
  Index count = 0;
  Index input = 0;
};

struct Sliding {
  enum class Mode : std::uint8_t { forward, transposed, adaptive, spans };

  Mode mode = Mode::forward;
  Index input = 1;
  Index output = 1;
  Index kernel = 1;
  Index stride = 1;
  Index padding = 0;
  Index dilation = 1;
  std::vector<Taps> spans{};  // In that mode, one for each output.

  // Padding and a transposed convolution's inserted zeros are skipped, never multiplied.
  Taps taps(Index out) const;
  Index tap_step() const;
  Index input_step() const;
  Index most_taps() const { return ceil_div(kernel, tap_step()); }  // Of one output.
  // Covers every input index that these outputs read.
  Range input_range(Range out) const;
  // The taps of a forward window that land on the input or its padding.
  Index taps_with_padding(Index out) const;
  // Whether a forward window reaches past the input.
  bool meets_padding() const {
    return padding > 0 || (output - 1) * stride + (kernel - 1) * dilation >= input;
  }
  // Whether each output reads just the input at its own index.
  bool is_identity() const {
    return spans.empty() && kernel == 1 && stride == 1 && padding == 0 && input == output;
  }
};

// One for each axis of a contraction or a window. Batch and channel axes are identities.
std::vector<Sliding> sliding_axes(const Graph& graph, const Node& node);
// The same for the layer whose gradient the node is. Its channel axis has one element.
std::vector<Sliding> sliding_of_layer(const Graph& graph, const Node& gradient);

}  // namespace tailfuse::ir

namespace tailfuse {
using ir::Range, ir::Sliding, ir::Taps;
}
