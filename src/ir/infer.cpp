#include "ir/inference.h"

#include <cmath>

namespace tailfuse::ir {
namespace {

bool is_for_sequences(Op op) {
  if (info(op).kind == Kind::routine) return op != Op::interpolate && !is_gradient(op);
  return op == Op::matmul || op == Op::attention || op == Op::triu || op == Op::tril ||
         op == Op::flip || op == Op::roll;
}

// Gives `list` one entry for each spatial axis.
template <class Extent>
void spell_out(const char* name, std::vector<Extent>& list, int axes, Index least) {
  if (list.size() <= 1) list = std::vector<Extent>(axes, list.empty() ? least : list[0]);
  require(length(list) == axes, name, " has ", list.size(), " entries for ", axes, " spatial axes");
  for (const Extent& entry : list) {
    require(entry >= least && entry <= kMaxAttribute, name, " must be between ", least,
            " and 2^31, not ", entry);
  }
}

// For the ops of convolutional networks.
template <class Extent>
class LayerInference : Inference<Extent> {
  using Base = Inference<Extent>;
  using Base::at_, Base::graph_, Base::node_;
  using Base::name, Base::operand, Base::pause, Base::reduce, Base::resolve_axes;
  using typename Base::Extents;

 public:
  using Base::Base;

  Extents shape() {
    check_operands();
    infer_type(graph_, node_);
    if (node_.kind() == Kind::source) return at_.shape;
    if (node_.kind() == Kind::constant) return {};
    if (node_.kind() == Kind::map) return this->broadcast_from(0);
    if (node_.op == Op::reshape) return reshape();
    if (is_for_sequences(node_.op)) return sequence_shape(graph_, node_);
    const auto paused = pause();
    if (node_.kind() == Kind::reduce) return reduce();
    if (node_.kind() == Kind::gather) return node_.op == Op::upsample ? upsample() : pad();
    switch (node_.op) {
      case Op::permute:
        return permute();
      case Op::broadcast:
        return widen();
      case Op::slice:
        return slice();
      case Op::concat:
        return join_operands();
      case Op::linear:
        return linear();
      case Op::conv:
      case Op::conv_transpose:
        return convolution();
      case Op::max_pool:
      case Op::min_pool:
      case Op::avg_pool:
        return pool();
      case Op::adaptive_avg_pool:
      case Op::adaptive_max_pool:
        return adaptive_pool();
      case Op::upsample_linear:
      case Op::upsample_cubic:
        return interpolation();
      case Op::weight_gradient:
        return weight_gradient();
      case Op::max_pool_gradient:
        expect_spatial_window();
        expect_from(1, pool());
        return operand(0);
      case Op::group_mean:
      case Op::group_variance:
        return group_statistic();
      case Op::rotate:
        return operand(0);
      case Op::interpolate: {
        Extents result = operand(0);
        result[at_.axes[0]] = at_.shape[0];
        return result;
      }
      case Op::span_sum: {
        Extents result = operand(0);
        result[at_.axes[0]] = length(at_.window);
        return result;
      }
      case Op::variance:
      case Op::logsumexp:
        return reduce();
      case Op::softmax:
      case Op::safe_softmax:
      case Op::log_softmax:
        resolve_axes_or_last();
        return operand(0);
      default:
        return norm();
    }
  }

 private:
  void check_operands() const {
    const OpInfo& op = info(node_.op);
    const int count = length(node_.operands);
    if (count < op.min_operands || count > op.max_operands) {
      fail("takes ", op.min_operands,
           op.max_operands > op.min_operands ? concat(" to ", op.max_operands) : "",
           op.max_operands == 1 ? " operand" : " operands", ", not ", count);
    }
    const auto numbers =
        std::ranges::count_if(node_.operands, [&](Id id) { return graph_[id].op == Op::constant; });
    require(numbers == 0 || op.kind == Kind::map || node_.op == Op::attend,
            "operands must be tensors, not numbers");
    require(numbers == 0 || numbers < count, "at least one operand must be a tensor");
  }

  void expect_from(int first, const Extents& expected) const {
    for (int i = first; i < length(node_.operands); ++i) {
      require(operand(i) == expected, name(i), " has shape ", operand(i), " but must be ",
              expected);
    }
  }

  void resolve_axes_or_last() {
    if (at_.axes.empty()) at_.axes = {-1};
    resolve_axes();
    std::ranges::sort(at_.axes);
  }

  Extents reshape() const {
    Extents result = at_.shape;
    const auto free = std::ranges::find(result, Extent{-1});
    if (free != result.end()) *free = 1;
    check_shape(result);
    const Extent count = element_count(operand(0));
    if (free != result.end() && std::ranges::count(result, Extent{0}) == 0)
      *free = count / element_count(result);
    const auto paused = pause();
    require(element_count(result) == count, name(0), " of shape ", operand(0),
            " does not fit shape ", at_.shape);
    return result;
  }

  Extents permute() {
    require(at_.axes.size() == operand(0).size(), "axes ", at_.axes, " must list all ",
            operand(0).size(), " axes of ", name(0));
    resolve_axes();
    Extents result;
    result.reserve(at_.axes.size());
    for (const Index axis : at_.axes) result.push_back(operand(0)[axis]);
    return result;
  }

  Extents widen() const {
    const Extents& x = operand(0);
    const auto fits = [](const Extent& own, const Extent& wanted) {
      return own == wanted || own == 1;
    };
    require(std::ranges::equal(x, at_.shape, fits), name(0), " of shape ", x,
            " does not broadcast to ", at_.shape, " axis by axis");
    return at_.shape;
  }

  Extents slice() {
    const Extents& x = operand(0);
    if (at_.start.empty()) at_.start.assign(x.size(), 0);
    if (at_.stride.empty()) at_.stride.assign(x.size(), 1);
    require(at_.start.size() == x.size() && at_.shape.size() == x.size() &&
                at_.stride.size() == x.size(),
            "start, shape and stride must have an entry for each of the ", x.size(), " axes of ",
            name(0));
    check_shape(at_.shape);
    for (int axis = 0; axis < length(x); ++axis) {
      const Extent& start = at_.start[axis];
      const Index stride = at_.stride[axis];
      require(stride != 0 && stride >= -kMaxAttribute && stride <= kMaxAttribute,
              "stride must be within 2^31 of 0 and not 0, but is ", stride);
      const bool inside = start >= 0 && start < x[axis];
      const Extent room = !inside      ? 0
                          : stride > 0 ? (x[axis] - 1 - start) / stride + 1
                                       : start / -stride + 1;
      require(at_.shape[axis] <= room && start >= 0 && start <= x[axis], at_.shape[axis],
              " elements from ", start, " in steps of ", stride, " leave axis ", axis, " of ",
              name(0), ", which has ", x[axis]);
    }
    return at_.shape;
  }

  Extents join_operands() {
    require(at_.axes.size() == 1, "axes must have one entry, not ", at_.axes.size());
    resolve_axes();
    const Index axis = at_.axes[0];
    Extents result = operand(0);
    for (int i = 1; i < length(node_.operands); ++i) {
      Extents others = operand(i);
      if (others.size() == result.size()) others[axis] = result[axis];
      require(others == result, name(i), " of shape ", operand(i), " does not join ", name(0),
              " of shape ", operand(0), " along axis ", axis);
      result[axis] += operand(i)[axis];
    }
    return result;
  }

  // The first of the `count` trailing axes that a pool or a gather covers.
  int first_covered_axis(int count) const {
    const int first = length(operand(0)) - count;
    require(first >= 1, name(0), " of shape ", operand(0), " must have rank ", count + 1,
            " or more");
    return first;
  }

  int first_gathered_axis(int count) const {
    require(count > 0, node_.op == Op::upsample ? "shape" : "before or after", " is missing");
    const int first = first_covered_axis(count);
    for (int axis = first; axis < first + count; ++axis)
      require(operand(0)[axis] > 0, "axis ", axis, " of ", name(0), " is empty");
    return first;
  }

  Extents pad() {
    const int count = std::max(length(at_.before), length(at_.after));
    const int first = first_gathered_axis(count);
    spell_out("before", at_.before, count, 0);
    spell_out("after", at_.after, count, 0);
    Extents result = operand(0);
    for (int i = 0; i < count; ++i) {
      Extent& extent = result[first + i];
      const Extent most = node_.op == Op::reflect_pad    ? extent - 1
                          : node_.op == Op::circular_pad ? extent
                                                         : kMaxAttribute;
      require(std::max(at_.before[i], at_.after[i]) <= most, "axis ", first + i, " of ", name(0),
              " has ", extent, " elements, so it takes a padding of at most ", most);
      extent += at_.before[i] + at_.after[i];
    }
    return result;
  }

  Extents upsample() { return resized(first_gathered_axis(length(at_.shape))); }

  // With `shape` as the extents from axis `first` on.
  Extents resized(int first) {
    spell_out("shape", at_.shape, length(at_.shape), 1);
    Extents result = operand(0);
    for (int i = 0; i < length(at_.shape); ++i) {
      // The index arithmetic needs this product.
      checked_product(example(result[first + i]), example(at_.shape[i]));
      result[first + i] = at_.shape[i];
    }
    return result;
  }

  Extents linear() const {
    const Extents& w = operand(1);
    Extents result = operand(0);
    require(w.size() == 2, name(1), " must have rank 2, not shape ", w);
    require(element_count(w) > 0, name(1), " of shape ", w, " is empty");
    require(!result.empty(), name(0), " must have rank 1 or more");
    require(result.back() == w[1], name(0), " has ", result.back(), " features but ", name(1),
            " expects ", w[1]);
    expect_from(2, {w[0]});
    result.back() = w[0];
    return result;
  }

  // Only a rewrite gives a convolution or a pool more padding at the end of an axis.
  Extent more_at_end(int i) const { return at_.after.empty() ? Extent(0) : at_.after[i]; }

  Extents convolution() {
    const Extents& x = operand(0);
    const Extents& w = operand(1);
    const bool transposed = node_.op == Op::conv_transpose;
    const int spatial = length(w) - 2;
    require(spatial >= 1 && spatial <= 3, name(1), " must have rank 3 to 5, not shape ", w);
    require(element_count(w) > 0, name(1), " of shape ", w, " is empty");
    require(x.size() == w.size(), name(0), " has rank ", x.size(), " but ", name(1), " has rank ",
            w.size());
    require(at_.groups >= 1 && w[0] % at_.groups == 0, "the ", w[0], " filters of ", name(1),
            " do not divide into ", at_.groups, " groups");
    const Extent all_groups = w[1] * at_.groups;
    const Extent expected = transposed ? w[0] : all_groups;
    require(x[1] == expected, name(0), " has ", x[1], " channels but ", name(1), " expects ",
            expected);
    spell_out("stride", at_.stride, spatial, 1);
    spell_out("padding", at_.padding, spatial, 0);
    spell_out("dilation", at_.dilation, spatial, 1);
    if (transposed) spell_out("output_padding", at_.output_padding, spatial, 0);

    Extents result;
    result.reserve(x.size());
    result.insert(result.end(), {x[0], transposed ? all_groups : w[0]});
    for (int i = 0; i < spatial; ++i) {
      const Extent in = x[2 + i];
      const Extent span = checked_product(at_.dilation[i], w[2 + i] - 1) + 1;
      require(in > 0, name(0), " of shape ", x, " has an empty spatial axis");
      if (transposed) {
        require(at_.output_padding[i] < std::max(at_.stride[i], at_.dilation[i]), "output_padding ",
                at_.output_padding, " must be smaller than the stride or the dilation");
        result.push_back(checked_product(in - 1, at_.stride[i]) + span + at_.output_padding[i] -
                         2 * at_.padding[i]);
        require(result.back() > 0, "padding ", at_.padding, " leaves no output on axis ", 2 + i);
      } else {
        const Extent padded = in + 2 * at_.padding[i] + more_at_end(i);
        require(padded >= span, "the kernel spans ", span, " on axis ", 2 + i, " but ", name(0),
                " has only ", padded, " with padding");
        result.push_back((padded - span) / at_.stride[i] + 1);
      }
    }
    expect_from(2, {result[1]});
    return result;
  }

  void expect_spatial_window() const {
    require(length(at_.window) + 2 == length(operand(0)), "window ", at_.window,
            " must cover all but two axes of ", name(0), " of shape ", operand(0));
  }

  Extents weight_gradient() {
    const Extents& x = operand(0);
    const Extents& g = operand(1);
    const int spatial = length(at_.window);
    expect_spatial_window();
    first_pooled_axis("window", spatial);
    require(g.size() == x.size() && element_count(x) > 0 && element_count(g) > 0, name(0), " and ",
            name(1), " must have one rank, and not be empty");
    require(at_.groups >= 1 && x[1] % at_.groups == 0 && g[1] % at_.groups == 0,
            "the channels do not divide into ", at_.groups, " groups");
    spell_out("window", at_.window, spatial, 1);
    spell_out("stride", at_.stride, spatial, 1);
    spell_out("padding", at_.padding, spatial, 0);
    spell_out("dilation", at_.dilation, spatial, 1);
    require(g[0] == x[0], name(0), " and ", name(1), " must have one batch");
    Extents result = {g[1], x[1] / at_.groups};
    result.insert(result.end(), at_.window.begin(), at_.window.end());
    return result;
  }

  Extents group_statistic() const {
    const Extents& x = operand(0);
    require(length(x) >= 2 && element_count(x) > 0 && at_.groups >= 1 && x[1] % at_.groups == 0,
            name(0), " of shape ", x, " does not divide into ", at_.groups, " groups");
    Extents result(x.size(), 1);
    result[0] = x[0];
    if (at_.groups != 1) result[1] = x[1];
    return result;
  }

  int first_pooled_axis(const char* attribute, int count) const {
    require(count >= 1 && count <= 3, attribute, " must have 1 to 3 entries, not ", count);
    const int first = first_covered_axis(count);
    for (int axis = first; axis < first + count; ++axis) {
      require(operand(0)[axis] > 0, name(0), " of shape ", operand(0), " has an empty pooled axis");
    }
    return first;
  }

  Extents pool() {
    const int spatial = length(at_.window);
    const int first = first_pooled_axis("window", spatial);
    if (at_.stride.empty()) at_.stride = at_.window;
    spell_out("window", at_.window, spatial, 1);
    spell_out("stride", at_.stride, spatial, 1);
    spell_out("padding", at_.padding, spatial, 0);
    if (node_.op != Op::avg_pool) spell_out("dilation", at_.dilation, spatial, 1);
    Extents result = operand(0);
    for (int i = 0; i < spatial; ++i) {
      const Extent in = result[first + i];
      const Index stride = at_.stride[i];
      const Index dilation = at_.dilation.empty() ? 1 : at_.dilation[i];
      require(2 * at_.padding[i] <= at_.window[i], "padding ", at_.padding,
              " must be at most half the window ", at_.window);
      Index slack = 2 * at_.padding[i] - checked_product(dilation, at_.window[i] - 1) - 1;
      // No window starts in the right padding.
      if (at_.ceil_mode) slack = std::min(slack + stride, at_.padding[i]) - 1;
      const Extent out = floor_div(in + more_at_end(i) + slack, stride) + 1;
      require(out > 0, "window ", at_.window, " does not fit ", name(0), " of shape ", operand(0));
      result[first + i] = out;
    }
    return result;
  }

  Extents adaptive_pool() { return resized(first_pooled_axis("shape", length(at_.shape))); }

  Extents interpolation() {
    const int count = length(at_.shape);
    require(at_.scale.empty() || length(at_.scale) == count, "scale has ", at_.scale.size(),
            " entries, but shape has ", count);
    for (const double factor : at_.scale)
      require(std::isnormal(factor) && factor > 0, "scale must be positive and finite, not ",
              factor);
    return adaptive_pool();
  }

  Extents norm() {
    const Extents& x = operand(0);
    require(std::isfinite(at_.eps) && at_.eps >= 0, "eps must be finite and not negative, not ",
            at_.eps);
    Extents affine;
    if (node_.op == Op::layer_norm) {
      resolve_axes_or_last();
      for (const Index axis : at_.axes) affine.push_back(x[axis]);
    } else {
      const int least = node_.op == Op::instance_norm ? 3 : 2;
      require(length(x) >= least, name(0), " of shape ", x, " must have rank ", least, " or more");
      require(at_.groups >= 1 && x[1] % at_.groups == 0, "the ", x[1], " channels of ", name(0),
              " do not divide into ", at_.groups, " groups");
      affine = {x[1]};
    }
    expect_from(1, affine);
    return x;
  }
};

}  // namespace

template <class Extent>
void infer(const BasicGraph<Extent>& graph, BasicNode<Extent>& node) {
  node.shape = LayerInference<Extent>(graph, node).shape();
  check_shape(node.shape);
}

template void infer(const BasicGraph<Index>&, Node&);
template void infer(const TracedGraph&, TracedNode&);

}  // namespace tailfuse::ir
