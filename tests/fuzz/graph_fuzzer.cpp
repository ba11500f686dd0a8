// Any text is either refused with a printable message that names its line, or is a graph within
// the limits that prints to text which reads back as the same graph. A small one can also
// be rewritten, and evaluated on inputs of its types.
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <stdexcept>

#include "ir/dimensions.h"
#include "ir/text_form.h"
#include "reference/reference.h"
#include "rewrite/rewrite.h"

namespace tailfuse::ir {
namespace {

void check(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error(what);
}

void check_message(const std::string& message) {
  check(message.starts_with("f:"), message);
  check(std::ranges::all_of(message, [](char c) { return c >= ' ' && c <= '~'; }), message);
}

bool same_number(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

void check_same(Node a, Node b) {
  const bool same_value =
      same_number(a.value, b.value) && same_number(a.attributes.fill, b.attributes.fill);
  a.attributes.fill = b.attributes.fill = 0;
  check(a.op == b.op && a.operands == b.operands && a.attributes == b.attributes && same_value &&
            a.shape == b.shape && a.dtype == b.dtype && a.offset == b.offset && a.name == b.name &&
            a.draw.distribution == b.draw.distribution && a.draw.a == b.draw.a &&
            a.draw.b == b.draw.b,
        "the round trip changes " + a.name);
}

void check_graph(const Graph& graph) {
  const Graph again = parse(print(graph), "printed");
  check(again.size() == graph.size() && again.outputs() == graph.outputs() &&
            again.weights_file() == graph.weights_file() && print(again) == print(graph),
        "the round trip changes the graph");
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    check_same(node, again[id]);
    check(node.rank() <= kMaxRank && element_count(node.shape) <= kMaxElements &&
              std::ranges::all_of(node.shape, [](Index extent) { return extent >= 0; }) &&
              flops(graph, node) >= 0,
          "a shape is out of range");
  }
}

bool is_small(const Graph& graph) {
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto is_long = [](Index extent) { return extent > 64; };
    if (element_count(node.shape) > 512 || std::ranges::any_of(node.shape, is_long) ||
        std::ranges::any_of(node.attributes.window, is_long))
      return false;
  }
  return true;
}

void check_rewriting(const Graph& graph) try {
  const Graph made = rewrite::run(graph, {}, false, {.interprets = true}).graph;
  auto next = made.outputs().begin();
  for (const Id id : graph.outputs()) {
    if (element_count(graph[id].shape) == 0) continue;
    check(next != made.outputs().end() && made[*next].dtype == graph[id].dtype &&
              made[*next].shape == graph[id].shape,
          "rewriting changes " + graph.name(id));
    ++next;
  }
} catch (const Error& error) {
  // A formula may have terms that are far larger than its value.
  const std::string message = error.what();
  check(!graph.dimensions.empty() && message.find("exceeds") != std::string::npos, message);
}

// Each source is one number, from the edges of its type.
void check_evaluation(const Graph& graph, std::size_t seed) {
  constexpr std::array<Index, 5> kBits = {0, 1, -1, std::numeric_limits<Index>::min(), 0x7F800000};
  std::vector<TypedInput> inputs;
  for (const Id id : graph.sources()) {
    const Node& source = graph[id];
    const std::size_t choices = source.dtype == Dtype::boolean ? 2 : kBits.size();
    inputs.emplace_back(&kBits[(seed + id) % choices], source.dtype, source.shape,
                        Shape(source.rank()));
  }
  reference::Evaluator evaluator(graph, inputs);
  try {
    for (const Id id : graph.outputs()) {
      if (const Index count = element_count(graph[id].shape); count > 0)
        evaluator.at(id, count - 1);
    }
  } catch (const Error& error) {
    const std::string message = error.what();
    check(message.ends_with("is out of range") || message.ends_with("is divided by 0"), message);
  }
}

template <class Make>
void check_unless_refused(Make make) {
  Graph graph;
  try {
    graph = make();
  } catch (const Error&) {
    return;
  }
  check_graph(graph);
}

void try_text(std::string_view text) {
  Graph graph;
  try {
    graph = parse(text, "f");
  } catch (const Error& error) {
    return check_message(error.what());
  }
  check_graph(graph);
  if (is_small(graph)) {
    check_rewriting(graph);
    check_evaluation(graph, text.size());
  }
  check_unless_refused([&] { return with_batch(graph, 3); });
  if (graph.dimensions.empty()) return;
  for (const Index size : {Index{1}, Index{8}, kMaxElements}) {
    check_unless_refused(
        [&] { return checked_at(graph, Shape(graph.dimensions.sizes.size(), size)); });
  }
}

// Most changes of single bytes only break the syntax. This one reaches shape inference.
std::string with_another_number(std::string text, std::mt19937& random) {
  constexpr std::string_view kNumber = "-0123456789";
  const std::size_t digit = text.find_first_of(kNumber, random() % (text.size() + 1));
  if (digit == std::string::npos) return text;
  const std::size_t begin = text.find_last_not_of(kNumber, digit) + 1;
  const std::size_t end = std::min(text.find_first_not_of(kNumber, digit), text.size());
  constexpr std::array kEdges = {0, 0, 0, 1, 2, 16, 24, 31, 32, 47, 48, 62, 63};
  const std::uint64_t size =
      (std::uint64_t{1} << kEdges[random() % kEdges.size()]) + random() % 3 - 1;
  return text.replace(begin, end - begin, concat(random() % 6 == 0 ? "-" : "", size));
}

}  // namespace
}  // namespace tailfuse::ir

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t room, unsigned seed) {
  std::mt19937 random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, room);
  const std::string text =
      tailfuse::ir::with_another_number({data, data + size}, random).substr(0, room);
  std::ranges::copy(text, data);
  return text.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tailfuse::ir::try_text({reinterpret_cast<const char*>(data), size});
  return 0;
}
