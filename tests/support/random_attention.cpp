// Random products of computed tensors, and attention in the many ways that models spell it.
#include <cmath>
#include <numeric>

#include "support/random_graph.h"
#include "support/typed_generator.h"

namespace tailfuse::testing {
namespace {

// The axes of a tensor of this rank, with one and the next swapped.
Attributes swapping(int rank, int first) {
  require(first >= 0, "too few axes");
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[first], axes[first + 1]);
  return {.axes = axes};
}

Shape leading_axes(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

}  // namespace

ir::Graph TypedGenerator::generate_attention() && {
  most_elements_ = 12000;
  const auto draw = [&] {
    Shape shape = list(static_cast<int>(random_.pick<Index>({0, 1, 2, 2, 2, 3})), 1, 3);
    if (!shape.empty()) shape.back() = random_.pick<Index>({1, 2, 4});
    shape.push_back(random_.between(1, random_.one_in(4) ? 70 : 12));
    shape.push_back(random_.pick<Index>({1, 3, 4, 8, 16, 20, 32, 32}));
    return attention(heads_of(shape));
  };
  while (!attempt(draw)) {
  }
  const Id y = values_.back();
  if (random_.one_in(3)) {
    attempt([&] {  // The heads are merged again.
      const int rank = graph_[y].rank();
      const Id moved = add(Op::permute, {y}, swapping(rank, rank - 3));
      Shape shape = leading_axes(graph_[moved].shape);
      shape.push_back(-1);
      return add(Op::reshape, {moved}, {.shape = shape});
    });
  }
  if (random_.one_in(3)) add_ops(1);
  return finish();
}

Id TypedGenerator::product(Id x) {
  const Shape own = graph_[x].shape;
  require(!own.empty(), "a scalar");
  const bool is_left = random_.one_in(2);
  const Index depth = is_left || own.size() == 1 ? own.back() : own.end()[-2];
  Shape shape = own.size() > 2 ? narrowed(leading_axes(own)) : Shape{};
  for (Index& extent : shape) extent = extent == 1 && random_.one_in(3) ? 2 : extent;
  if (random_.one_in(6)) shape.insert(shape.begin(), 2);
  const Index width = random_.between(1, 24);
  shape.insert(shape.end(), {is_left ? depth : width, is_left ? width : depth});
  Id other = random_.one_in(8) ? source(Op::input, {depth}) : heads_of(shape);
  if (random_.one_in(6)) other = add(Op::permute, {x}, swapping(length(own), length(own) - 2));
  return add(Op::matmul, is_left ? std::vector{x, other} : std::vector{other, x});
}

// A source, a view of one, or the heads of a projection.
Id TypedGenerator::heads_of(const Shape& shape) {
  const int rank = length(shape);
  if (random_.one_in(2)) return source(random_.one_in(8) ? Op::param : Op::input, shape);
  const int first = rank > 2 && !random_.one_in(4) ? rank - 3 : rank - 2;
  Shape swapped = shape;
  std::swap(swapped[first], swapped[first + 1]);
  Id x = -1;
  if (random_.one_in(2)) {
    x = source(Op::input, swapped);
  } else {
    Shape rows = leading_axes(swapped);
    rows.push_back(random_.pick<Index>({3, 16}));
    x = source(Op::input, rows);
    x = add(Op::linear, {x, source(Op::param, {swapped[rank - 2] * swapped.back(), rows.back()})});
    x = add(Op::reshape, {x}, {.shape = swapped});
  }
  return add(Op::permute, {x}, swapping(rank, first));
}

Id TypedGenerator::attention(Id q) {
  const Shape shape = graph_[q].shape;
  const int rank = length(shape);
  require(rank > 1, "too few axes");
  Shape keys = shape;
  for (int axis = 0; axis < rank - 2; ++axis) {
    if (random_.one_in(4)) keys[axis] = axis == rank - 3 ? divisor_of(shape[axis]) : 1;
  }
  if (random_.one_in(2))
    keys[rank - 2] = random_.between(random_.one_in(10) ? 0 : 1, random_.one_in(5) ? 150 : 20);
  Shape values = keys;
  if (random_.one_in(2)) values.back() = random_.between(1, 20);
  if (rank > 2 && random_.one_in(10)) values[rank - 3] = shape[rank - 3];
  Id k = keys == shape && random_.one_in(6) ? q : heads_of(keys);
  const Id v = values == keys && random_.one_in(6) ? k : heads_of(values);
  if (shape.back() == 32 || (shape.back() == 4 && random_.one_in(4))) {
    q = rotated(q);
    k = rotated(k);
  }
  if (random_.one_in(2)) return spelled_attention(q, k, v);

  std::vector<Id> operands = {q, k, v};
  Shape scores = shape;
  scores.back() = keys[rank - 2];
  if (random_.one_in(2)) {
    operands.push_back(random_.one_in(4)   ? positions_mask(scores)
                       : random_.one_in(2) ? source(Op::input, narrowed(scores))
                                           : typed_source(Dtype::boolean, narrowed(scores)));
  }
  Attributes at{.causal = random_.one_in(2)};
  if (at.causal && random_.one_in(2)) at.diagonal = list(1, -3, scores.back());
  if (random_.one_in(3)) at.scale = {random_.pick<double>({0.125, -0.5, 1})};
  return add(Op::attention, operands, at);
}

// A rotary embedding in either spelling, and at times something that only looks like one.
Id TypedGenerator::rotated(Id x) {
  const int rank = graph_[x].rank();
  Attributes half{.shape = graph_[x].shape, .start = Shape(rank)};
  half.shape.back() /= 2;
  Id low = add(Op::slice, {x}, half);
  half.start.back() = half.shape.back();
  Id high = add(Op::slice, {x}, half);
  if (random_.one_in(10)) std::swap(low, high);

  const bool joins_last = random_.one_in(2);
  Shape shape = joins_last ? half.shape : graph_[x].shape;
  for (int axis = 0; axis < rank - 1; ++axis) {
    if (random_.one_in(6) == (axis == rank - 2)) shape[axis] = 1;
  }
  const Id angles = source(random_.one_in(2) ? Op::param : Op::input, shape);
  const Id cos = add(Op::cos, {angles});
  const Id sin = add(Op::sin, {angles});
  const auto either_way = [&](Op op, Id a, Id b) {
    return add(op, random_.one_in(3) ? std::vector{b, a} : std::vector{a, b});
  };
  const auto two_products = [&](Op op, Id a, Id b, Id c, Id d) {
    const Id first = either_way(Op::mul, a, b);
    const Id second = either_way(Op::mul, c, d);
    return op == Op::add || random_.one_in(4) ? either_way(op, first, second)
                                              : add(op, {first, second});
  };
  const Attributes last{.axes = {-1}};
  if (!joins_last)
    return two_products(Op::add, x, cos, add(Op::concat, {add(Op::neg, {high}), low}, last), sin);
  return add(
      Op::concat,
      {two_products(Op::sub, low, cos, high, sin), two_products(Op::add, low, sin, high, cos)},
      last);
}

// Each of its heads as often as those of q share it.
Id TypedGenerator::repeated(Id x, const Shape& q) {
  Shape shape = graph_[x].shape;
  const int axis = length(q) - 3;
  if (axis < 0 || shape[axis] == q[axis] || (shape[axis] == 1 && random_.one_in(2))) return x;
  Shape split = shape;
  // Before the heads, it tiles them instead, which must not be taken for sharing.
  const int added = random_.one_in(6) ? axis : axis + 1;
  split.insert(split.begin() + added, 1);
  x = add(Op::reshape, {x}, {.shape = split});
  split[added] = q[axis] / shape[axis];
  x = add(Op::broadcast, {x}, {.shape = split});
  shape[axis] = q[axis];
  return add(Op::reshape, {random_.one_in(2) ? add(Op::copy, {x}) : x}, {.shape = shape});
}

// The same matrices, with `leading` as the axes before them.
Id TypedGenerator::regrouped(Id x, const Shape& leading) {
  require(graph_[x].rank() > 1, "too few axes");
  Shape shape = leading;
  shape.insert(shape.end(), graph_[x].shape.end() - 2, graph_[x].shape.end());
  return shape == graph_[x].shape ? x : add(Op::reshape, {x}, {.shape = shape});
}

Id TypedGenerator::scoring(Id scores) {
  const Shape shape = graph_[scores].shape;
  const auto hidden = [&] { return number(random_.pick<double>({-HUGE_VAL, -HUGE_VAL, -1e4})); };
  switch (random_.between(0, 7)) {
    case 0:
      return add(random_.pick<Op>({Op::mul, Op::div}),
                 {scores, number(random_.pick<double>({0.25, -2}))});
    case 1:
      return add(Op::mul, {add(Op::tanh, {add(Op::div, {scores, number(5)})}), number(5)});
    case 2:
      return add(Op::add, {source(Op::input, narrowed(shape)), scores});
    case 3:
      return add(Op::where, {positions_mask(shape), scores, hidden()});
    case 4:
      return add(Op::where, {typed_source(Dtype::boolean, narrowed(shape)), scores, hidden()});
    case 5:
      return add(Op::add, {scores, add(Op::where, {mask_for(scores), number(0), hidden()})});
    case 6:
      return combination(scores);
    default:
      return choice(scores);
  }
}

Id TypedGenerator::spelled_attention(Id q, Id k, Id v) {
  const Shape shape = graph_[q].shape;
  Shape whole = leading_axes(shape);
  k = repeated(k, shape);
  v = repeated(v, shape);
  const bool may_regroup =
      leading_axes(graph_[k].shape) == whole && leading_axes(graph_[v].shape) == whole;
  const auto some_grouping = [&] {
    if (!may_regroup || !random_.one_in(3)) return whole;
    const Index count = element_count(whole);
    const Index part = divisor_of(count);
    return random_.one_in(3) ? Shape{part, count / part} : Shape{count};
  };
  const auto grouped = [&](Id x, const Shape& leading) {
    return may_regroup ? regrouped(x, leading) : x;
  };
  const Shape first = some_grouping();
  q = grouped(add(Op::mul, {q, number(random_.pick<double>({1, 0.25}))}), first);
  k = grouped(add(Op::permute, {k}, swapping(length(shape), length(shape) - 2)), first);
  Id scores = add(Op::matmul, {q, k});
  for (Index left = random_.between(0, 3); left > 0; --left)
    scores = scoring(grouped(scores, some_grouping()));
  Id weights = add(Op::softmax, {scores}, {.axes = {random_.one_in(12) ? -2 : -1}});
  if (random_.one_in(4)) {
    weights = add(Op::where, {add(Op::not_equal, {weights, weights}), number(0), weights});
  } else if (random_.one_in(4)) {
    const Id largest = add(Op::max, {scores}, {.axes = {-1}, .keepdim = true});
    weights = add(Op::where, {add(Op::equal, {largest, number(-HUGE_VAL)}), number(0), weights});
  }
  if (random_.one_in(12)) graph_.add_output(random_.one_in(2) ? weights : scores);
  const Shape last = some_grouping();
  weights = grouped(weights, last);
  return add(Op::matmul, {weights, grouped(v, last)});
}

ir::Graph random_attention(Random& random) { return TypedGenerator(random).generate_attention(); }

}  // namespace tailfuse::testing
