// contraction(x, w, b) * s == contraction(x, w * s, b * s), where s varies with the channel alone,
// and the products are finite. With fold_bias, this takes in a batch norm in eval mode. A positive
// number also passes a clamp on its way, and scales the bounds.
#include <cmath>
#include <span>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

// The weights are scaled, and so packed, on each call. That pays where each is used this often.
constexpr Index kLeastOutputsPerWeight = 64;
constexpr Index kLeastOutputs = 1 << 18;

// One factor for each output channel, applied to the weights.
Id scale_weights(Editor& editor, const Node& product, Id factors) {
  const Id w = product.operands[1];
  const Sizes& shape = editor[w].shape;
  const Size& groups = product.attributes.groups;
  Sizes view = shape;
  Sizes along(shape.size(), 1);
  if (product.op != Op::conv_transpose) {
    along[0] = shape[0];
  } else {  // w is [group, in, out, ...].
    view[0] = view[0] / groups;
    view.insert(view.begin(), groups);
    along[1] = shape[1];
    along.insert(along.begin(), groups);
  }
  const Id scaled = editor.add(Op::mul, {editor.reshape(w, view), editor.reshape(factors, along)});
  editor.watch(scaled);
  return editor.reshape(scaled, shape);
}

std::optional<Id> fold_into_product(Editor& editor, const Node& node) {
  for (int i = 0; i < 2; ++i) {
    if (!editor.may_alter_operands(node.operands[i])) continue;
    Node product = editor[node.operands[i]];
    const Id factor = node.operands[1 - i];
    if (product.shape != node.shape || varies_within_channel(editor[factor], product)) continue;
    // Scaled weights would have more bits than their type.
    if (product.precision != Dtype::float32 && !editor.is_forced()) continue;
    const Size weights = element_count(editor[product.operands[1]].shape);
    const bool is_free = product.op != Op::linear && editor.is_frozen(product.operands[1]) &&
                         editor.is_frozen(factor);
    const Size outputs = element_count(node.shape);
    if (!editor.is_forced() && !is_free &&
        (outputs < kLeastOutputsPerWeight * weights || outputs < kLeastOutputs))
      continue;

    const bool is_number = editor[factor].op == Op::constant;
    const Size count = element_count(editor[factor].shape);
    const auto times_factor = [&](Id id) {
      const Sizes ones(editor[id].rank(), 1);
      const Id scaled = editor.add(
          Op::mul,
          {id, is_number ? factor : editor.reshape(factor, count > 1 ? Sizes{count} : ones)});
      editor.watch(scaled);
      return scaled;
    };
    product.operands[1] =
        count > 1 ? scale_weights(editor, product, factor) : times_factor(product.operands[1]);
    if (product.operands.size() > 2) product.operands[2] = times_factor(product.operands[2]);
    editor.note(concat("a scale joins the weights of ", ir::info(product.op).name));
    return editor.add(product.op, product.operands, product.attributes);
  }
  return std::nullopt;
}

std::optional<Id> fold_through_clamp(Editor& editor, Node node) {
  if (editor[node.operands[0]].op == Op::constant) std::swap(node.operands[0], node.operands[1]);
  Node clamp = editor[node.operands[0]];
  const auto is_number = [&](Id id) { return editor[id].op == Op::constant; };
  const auto factor = static_cast<float>(editor[node.operands[1]].value);
  if ((clamp.op != Op::relu && clamp.op != Op::clamp && clamp.op != Op::minimum &&
       clamp.op != Op::maximum) ||
      !editor.has_one_user(node.operands[0]) || !is_number(node.operands[1]) ||
      !std::isnormal(factor) || factor < 0 ||
      !std::all_of(clamp.operands.begin() + 1, clamp.operands.end(), is_number))
    return std::nullopt;
  node.operands[0] = clamp.operands[0];
  const std::optional<Id> scaled = fold_into_product(editor, node);
  if (!scaled) return std::nullopt;
  clamp.operands[0] = *scaled;
  for (Id& bound : std::span(clamp.operands).subspan(1))
    bound = editor.constant(static_cast<float>(editor[bound].value) * factor);
  return editor.add(clamp.op, clamp.operands);
}

}  // namespace

std::optional<Id> fold_scale(Editor& editor, const Node& node) {
  if (node.op != Op::mul) return std::nullopt;
  const std::optional<Id> folded = fold_into_product(editor, node);
  return folded ? folded : fold_through_clamp(editor, node);
}

}  // namespace tailfuse::rewrite
