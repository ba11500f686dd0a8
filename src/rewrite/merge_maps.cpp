// Each map is a pass over a tile, however cheap. So a scale and a shift become one, and so do the
// ops in which exporters spell a hard sigmoid, a hard swish or a GELU.
#include <cmath>
#include <numbers>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// Within a float's rounding, as files round 1/6 in several ways.
bool is_about(double number, double value) { return std::abs(number - value) <= 3e-7 * value; }

bool is_about(const Node& node, double value) {
  return node.op == Op::constant && is_about(node.value, value);
}

// The x in a map of x and then these numbers, if nothing else reads that map.
std::optional<Id> inside(const Editor& editor, Id id, Op op,
                         std::initializer_list<double> numbers) {
  if (editor[id].op != op || !editor.has_one_user(id)) return std::nullopt;
  Node node = editor[id];
  if ((op == Op::add || op == Op::mul) && editor[node.operands[0]].op == Op::constant)
    std::swap(node.operands[0], node.operands[1]);
  int i = 0;
  for (const double number : numbers) {
    if (!is_about(editor[node.operands[++i]], number)) return std::nullopt;
  }
  return node.operands[0];
}

// The x in clamp(x + 3, 0, 6).
std::optional<Id> inside_ramp(const Editor& editor, Id id) {
  const std::optional<Id> shifted = inside(editor, id, Op::clamp, {0, 6});
  return shifted ? inside(editor, *shifted, Op::add, {3}) : std::nullopt;
}

std::optional<Id> merge_product(Editor& editor, Id a, Id b) {
  if (inside(editor, a, Op::hardsigmoid, {}) == b) return editor.add(Op::hardswish, {b});
  if (!is_about(editor[b], 1.0 / 6)) return std::nullopt;
  const std::optional<Id> x = inside_ramp(editor, a);
  return x ? std::optional(editor.add(Op::hardsigmoid, {*x})) : std::nullopt;
}

// A product of maps that nothing else reads, as a number and the other factors.
struct Factors {
  Factors(const Editor& editor, const Node& product) {
    for (const Id id : product.operands) take(editor, id);
  }
  Factors(const Editor& editor, Id id) { take(editor, id); }

  void take(const Editor& editor, Id id) {
    constexpr int kMostFactors = 8;
    const Node& node = editor[id];
    if (node.op == Op::constant) {
      number *= node.value;
    } else if (node.op == Op::mul && editor.has_one_user(id) && ++seen < kMostFactors) {
      for (const Id operand : node.operands) take(editor, operand);
    } else {
      others.push_back(id);
    }
  }

  bool has_number(double value) const { return is_about(number, value); }

  double number = 1;
  std::vector<Id> others;
  int seen = 0;
};

// Whether it is x + 0.044715 x^3. An earlier merge may have made that one map.
bool is_gelu_cubic(const Editor& editor, const Node& sum, Id x) {
  const bool is_merged = sum.op == Op::mul_add && sum.operands[2] == x;
  if (!is_merged && (sum.op != Op::add || !contains(sum.operands, x))) return false;
  Factors cube(editor, sum.operands[sum.operands[0] == x && !is_merged ? 1 : 0]);
  if (is_merged) cube.take(editor, sum.operands[1]);
  return cube.has_number(0.044715) && cube.others == std::vector{x, x, x};
}

// x / 2 * (1 + erf(x / sqrt(2))), or the same with its approximation by tanh.
std::optional<Id> merge_gelu(Editor& editor, const Node& product) {
  const Factors outer(editor, product);
  for (int i = 0; i < 2 && outer.others.size() == 2 && outer.has_number(0.5); ++i) {
    const Id x = outer.others[i];
    const std::optional<Id> bend = inside(editor, outer.others[1 - i], Op::add, {1});
    if (!bend || (editor[*bend].op != Op::erf && editor[*bend].op != Op::tanh)) continue;
    const Factors inner(editor, editor[*bend].operands[0]);
    if (inner.others.size() != 1) continue;
    if (editor[*bend].op == Op::erf) {
      if (inner.has_number(std::numbers::sqrt2 / 2) && inner.others[0] == x)
        return editor.add(Op::gelu, {x});
    } else if (inner.has_number(std::numbers::sqrt2 * std::numbers::inv_sqrtpi) &&
               is_gelu_cubic(editor, editor[inner.others[0]], x)) {
      return editor.add(Op::gelu_tanh, {x});
    }
  }
  return std::nullopt;
}

// Two large factors are left alone: a variance that is spelled out may count on equal roundings.
std::optional<Id> merge_sum(Editor& editor, Id a, Id b) {
  const Node& product = editor[a];
  for (int i = 0; i < 2 && product.op == Op::mul && editor.has_one_user(a); ++i) {
    const Node& scale = editor[product.operands[1 - i]];
    if (editor[product.operands[i]].shape == product.shape && scale.shape != product.shape)
      return editor.add(Op::mul_add, {product.operands[i], product.operands[1 - i], b});
  }
  return std::nullopt;
}

}  // namespace

std::optional<Id> merge_hardswish(Editor& editor, const Node& node) {
  if (node.op != Op::div && node.op != Op::mul) return std::nullopt;
  const int place = node.op == Op::mul && editor[node.operands[0]].op == Op::constant ? 0 : 1;
  const Id scaled = node.operands[1 - place];
  const Node& product = editor[scaled];
  if (!is_about(editor[node.operands[place]], node.op == Op::div ? 6 : 1.0 / 6) ||
      product.op != Op::mul || !editor.has_one_user(scaled))
    return std::nullopt;
  for (int i = 0; i < 2; ++i) {
    if (inside_ramp(editor, product.operands[i]) == product.operands[1 - i])
      return editor.add(Op::hardswish, {product.operands[1 - i]});
  }
  return std::nullopt;
}

std::optional<Id> merge_maps(Editor& editor, const Node& node) {
  if (node.op == Op::clamp && is_about(editor[node.operands[1]], 0) &&
      is_about(editor[node.operands[2]], 1)) {
    const std::optional<Id> x = inside(editor, node.operands[0], Op::mul_add, {1.0 / 6, 0.5});
    return x ? std::optional(editor.add(Op::hardsigmoid, {*x})) : std::nullopt;
  }
  if (const auto gelu = node.op == Op::mul ? merge_gelu(editor, node) : std::nullopt) return gelu;
  for (int i = 0; i < 2 && (node.op == Op::mul || node.op == Op::add); ++i) {
    if (editor[node.operands[i]].shape != node.shape) continue;
    if (const auto merged = (node.op == Op::mul ? merge_product : merge_sum)(
            editor, node.operands[i], node.operands[1 - i]))
      return merged;
  }
  return std::nullopt;
}

}  // namespace tailfuse::rewrite
