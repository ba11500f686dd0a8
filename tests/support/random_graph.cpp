#include "support/random_graph.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "support/generator.h"

namespace tailfuse::testing {
namespace {

// These and div need their operands chosen with care. Every other pointwise op is drawn from the op
// table.
const std::vector<Op> kSteep = {Op::sqrt, Op::rsqrt, Op::log, Op::exp};
const std::vector<Op> kPiecewise = {Op::hardshrink, Op::threshold, Op::softplus};

std::vector<Op> plain_maps(bool unary) {
  std::vector<Op> ops;
  for (const ir::OpInfo& row : ir::all_ops()) {
    const bool plain =
        std::ranges::count(kSteep, row.op) + std::ranges::count(kPiecewise, row.op) == 0 &&
        row.op != Op::div;
    if (row.maps_floats() && !row.has(ir::kFormat3) && plain && (row.min_operands == 1) == unary)
      ops.push_back(row.op);
  }
  return ops;
}

}  // namespace

ir::Graph Generator::generate(bool with_contraction, Index ops) && {
  const Index rank = random_.between(with_contraction ? 1 : 0, 5);
  const Index widest = rank > 4 ? 5 : rank > 3 ? 9 : 40;
  Shape shape = list(static_cast<int>(rank), 1, widest);
  if (rank > 2) shape[0] = random_.between(1, 3);
  if (rank > 2) shape[1] = random_.pick<Index>({1, 2, 3, 6, 8, 12, 16, 20, 36});
  values_.push_back(source(Op::input, shape));
  while (with_contraction && !attempt([&] { return contraction(values_[0]); })) {
  }
  for (Index left = ops; left > 0;) {
    const Id x = random_.one_in(5) ? random_.pick(values_) : values_.back();
    left -= attempt([&] { return linear_ ? linear_op(x) : any_op(x); }) ? 1 : 0;
  }
  graph_.add_output(values_.back());
  while (ops > 0 && random_.one_in(3)) graph_.add_output(random_.pick(values_));
  return std::move(graph_);
}

Id Generator::any_op(Id x) {
  if (random_.one_in(4)) return movement(x);
  // clang-format off
  switch (random_.between(0, 15)) {
    case 0:         return contraction(x);
    case 1: case 2: return pool(x);
    case 3: case 4: return reduction(x);
    case 5: case 6: return norm(x);
    case 7:         return view(x);
    case 11:        return steep_map(x);
    case 12:        return piecewise_map(x);
    case 8: case 9: case 10:
                    return add(random_.pick(plain_maps(true)), {x});
    default:        return combination(x);
  }
  // clang-format on
}

// Mostly away from where the op has no value, or no bounded slope.
Id Generator::steep_map(Id x) {
  const Op op = random_.pick(kSteep);
  if (random_.one_in(6)) return add(op, {x});
  return add(op, {op == Op::exp ? add(Op::minimum, {x, number(2)})
                                : add(Op::add, {add(Op::abs, {x}), number(0.25)})});
}

Id Generator::piecewise_map(Id x) {
  const Op op = random_.pick(kPiecewise);
  if (op == Op::hardshrink) return add(op, {x, number(std::abs(random_.signed_unit()))});
  if (op == Op::threshold) return add(op, {x, number(random_.signed_unit()), partner(x)});
  return add(
      op, {x, number(random_.pick<double>({1, 0.5, 3})), number(random_.pick<double>({20, 1.5}))});
}

Id Generator::movement(Id x) {
  const int rank = graph_[x].rank();
  require(rank > 1, "too few axes");
  // clang-format off
  switch (random_.between(0, 7)) {
    case 0:         return gather(x, random_.between(1, rank - 1));
    case 1:         return slice(x);
    case 2: case 3: return join(x);
    case 4:         return shuffle(x);
    default:        return convolution_with_intake(x);
  }
  // clang-format on
}

Id Generator::gather(Id x, Index axes) {
  const auto count = static_cast<int>(axes);
  const Op op = random_.pick<Op>(
      {Op::pad, Op::reflect_pad, Op::replicate_pad, Op::circular_pad, Op::upsample, Op::upsample});
  if (op != Op::upsample) {
    return add(op, {x},
               {.before = list(count, 0, 2),
                .after = list(count, 0, 3),
                .fill = op == Op::pad && random_.one_in(2) ? 0.5 : 0});
  }
  Shape shape(graph_[x].shape.end() - count, graph_[x].shape.end());
  const bool whole = !random_.one_in(3);
  for (Index& extent : shape)
    extent = whole ? extent * random_.between(1, 3) : random_.between(1, 2 * extent);
  return add(op, {x}, {.shape = shape});
}

Id Generator::slice(Id x) {
  Attributes at;
  for (const Index extent : graph_[x].shape) {
    const bool whole = random_.one_in(2);
    const Index start = whole ? 0 : random_.between(0, extent - 1);
    const Index stride = whole ? 1 : random_.pick<Index>({1, 1, 2, -1});
    at.start.push_back(start);
    at.stride.push_back(stride);
    at.shape.push_back(
        whole ? extent
              : random_.between(1, stride > 0 ? ceil_div(extent - start, stride) : start + 1));
  }
  return add(Op::slice, {x}, at);
}

// With new values, and often with the same ones again and one more, as in a dense block.
Id Generator::join(Id x) {
  const Attributes along{
      .axes = {random_.one_in(2) ? 1 : random_.between(0, graph_[x].rank() - 1)}};
  std::vector<Id> parts = {x};
  const auto extend = [&] {
    const Index choice = random_.between(0, 3);
    parts.push_back(choice == 0 ? random_.pick(values_)
                    : choice == 1
                        ? source(Op::input, graph_[x].shape)
                        : add(random_.pick<Op>({Op::tanh, Op::neg, Op::silu}), {parts.back()}));
    return add(Op::concat, parts, along);
  };
  const Id first = extend();
  if (random_.one_in(2)) return first;
  graph_.add_output(add(Op::sigmoid, {first}));
  return extend();
}

// Moves a part of the channels into the last axis.
Id Generator::shuffle(Id x) {
  if (random_.one_in(2)) x = contraction(x);
  Shape shape = graph_[x].shape;
  const Index factor = divisor_of(shape[1]);
  shape[1] /= factor;
  Shape split = shape;
  split.insert(split.begin() + 2, factor);
  Shape axes(split.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + 2, axes.begin() + 3, axes.end());
  shape.back() *= factor;
  return add(Op::reshape,
             {add(Op::permute, {add(Op::reshape, {x}, {.shape = split})}, {.axes = axes})},
             {.shape = shape});
}

Id Generator::convolution_with_intake(Id x) {
  const int rank = graph_[x].rank();
  require(rank > 2, "too few axes");
  if (random_.one_in(3)) x = norm(x);
  for (Index left = random_.between(1, 3); left > 0; --left) {
    Shape each = graph_[x].shape;
    for (int axis = 0; axis < rank; ++axis)
      each[axis] = axis > 1 || random_.one_in(3) ? 1 : each[axis];
    x = random_.one_in(2) ? gather(x, random_.between(1, rank - 2))
        : random_.one_in(2)
            ? add(Op::silu, {x})
            : add(random_.pick<Op>({Op::sub, Op::leaky_relu}), {x, source(Op::input, each)});
  }
  if (random_.one_in(2)) return contraction(x);
  Shape w = list(rank, 1, 3);
  w[0] = random_.between(1, 20);
  w[1] = graph_[x].shape[1];
  return add(Op::conv, {x, source(Op::param, w)}, {.padding = list(rank - 2, 0, 1)});
}

Id Generator::linear_op(Id x) {
  const Shape shape = graph_[x].shape;
  require(!shape.empty() || random_.one_in(2), "a scalar");
  if (shape.empty() || random_.one_in(8)) return random_.one_in(2) ? any_op(x) : norm(x);
  if (random_.one_in(3)) {
    Shape channels(shape.size(), 1);
    const int axis = length(shape) > 2 ? 1 : length(shape) - 1;
    channels[axis] = shape[axis];
    return add(random_.pick<Op>({Op::mul, Op::mul, Op::add, Op::sub}),
               {x, random_.one_in(2) ? partner(x) : source(Op::input, channels)});
  }
  if (random_.one_in(2)) {
    return add(random_.pick<Op>({Op::sum, Op::mean}), {x},
               {.axes = some_axes(length(shape)), .keepdim = random_.one_in(2)});
  }
  const auto spatial = static_cast<int>(random_.between(1, 3));
  return add(
      Op::avg_pool, {x},
      {.window = list(spatial, 1, 4), .stride = random_.one_in(2) ? list(spatial, 1, 4) : Shape{}});
}

Id Generator::contraction(Id x) {
  const Shape in = graph_[x].shape;
  require(!in.empty(), "a scalar");
  std::vector<Id> operands = {x};
  if (in.size() < 3 || random_.one_in(6)) {
    const Index features = random_.between(1, 80);
    operands.push_back(source(Op::param, {features, in.back()}));
    if (random_.one_in(2)) operands.push_back(source(Op::param, {features}));
    return add(Op::linear, operands);
  }
  require(in[1] > 0, "no channels");
  const int spatial = length(in) - 2;
  const bool transposed = random_.one_in(2);
  const Index groups = random_.one_in(3) ? divisor_of(in[1]) : random_.one_in(8) ? in[1] : 1;
  const Index each = random_.one_in(4) ? 1 : random_.between(1, 72 / groups + 1);
  Shape w = list(length(in), 1, spatial == 3 ? 3 : 5);
  w[0] = transposed ? in[1] : groups * each;
  w[1] = transposed ? each : in[1] / groups;
  operands.push_back(source(Op::param, w));
  if (random_.one_in(2)) operands.push_back(source(Op::param, {groups * each}));
  return add(transposed ? Op::conv_transpose : Op::conv, operands,
             {.stride = list(spatial, 1, random_.between(1, 4)),
              .padding = list(spatial, 0, random_.between(0, 4)),
              .output_padding = transposed ? list(spatial, 0, random_.between(0, 2)) : Shape{},
              .dilation = list(spatial, 1, random_.between(1, 3)),
              .groups = groups});
}

Id Generator::pool(Id x) {
  const auto spatial = static_cast<int>(random_.between(1, 3));
  if (random_.one_in(5))
    return add(random_.pick<Op>({Op::adaptive_avg_pool, Op::adaptive_max_pool}), {x},
               {.shape = list(spatial, 1, random_.between(1, 7))});
  const bool largest = random_.one_in(2);
  return add(largest ? Op::max_pool : Op::avg_pool, {x},
             {.window = list(spatial, 1, 4),
              .stride = random_.one_in(2) ? list(spatial, 1, 3) : Shape{},
              .padding = list(spatial, 0, random_.between(0, 2)),
              .dilation = largest ? list(spatial, 1, random_.between(1, 2)) : Shape{},
              .ceil_mode = random_.one_in(2),
              .count_include_pad = largest || random_.one_in(2)});
}

Id Generator::reduction(Id x) {
  const Op op = random_.pick<Op>({Op::sum, Op::mean, Op::max, Op::min, Op::variance, Op::logsumexp,
                                  Op::softmax, Op::log_softmax});
  return add(op, {x},
             {.axes = some_axes(graph_[x].rank()),
              .keepdim = ir::info(op).takes("keepdim") && random_.one_in(2)});
}

Id Generator::norm(Id x) {
  const Shape shape = graph_[x].shape;
  const Op op =
      random_.pick<Op>({Op::layer_norm, Op::group_norm, Op::instance_norm, Op::batch_norm});
  require(length(shape) >= (op == Op::layer_norm ? 1 : 2), "too few axes");
  Attributes at{.eps = 0.01};
  if (op == Op::layer_norm) at.axes = some_axes(length(shape));
  if (op == Op::group_norm) at.groups = divisor_of(shape[1]);
  Shape affine;
  for (const Index axis : op == Op::layer_norm ? at.axes : Shape{1}) affine.push_back(shape[axis]);
  std::vector<Id> operands = {x};
  for (Index i = random_.between(0, 2); i > 0; --i) operands.push_back(source(Op::input, affine));
  return add(op, operands, at);
}

Id Generator::view(Id x) {
  Shape shape = graph_[x].shape;
  if (random_.one_in(3)) {
    Shape axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    for (int i = 1; i < length(axes); ++i) std::swap(axes[i], axes[random_.between(0, i)]);
    return add(Op::permute, {x}, {.axes = axes});
  }
  if (random_.one_in(4)) {
    std::ranges::replace(shape, 1, random_.between(1, 5));
    return add(Op::broadcast, {x}, {.shape = shape});
  }
  if (shape.empty()) return add(Op::reshape, {x}, {.shape = {1, 1}});
  const Index axis = random_.between(0, length(shape) - 1);
  if (axis > 0 && random_.one_in(2)) {
    shape[axis - 1] *= shape[axis];
    shape.erase(shape.begin() + axis);
  } else {
    const Index part = divisor_of(shape[axis]);
    shape[axis] /= part;
    shape.insert(shape.begin() + axis + random_.between(0, 1), part);
  }
  return add(Op::reshape, {x}, {.shape = shape});
}

// A number, an earlier value, or a new tensor that broadcasts with `x` and may widen it.
Id Generator::partner(Id x) {
  if (random_.one_in(3)) return number(2 * random_.signed_unit());
  if (random_.one_in(2)) return random_.pick(values_);
  Shape shape = graph_[x].shape;
  for (Index& extent : shape)
    extent = random_.one_in(2) ? 1 : extent == 1 ? random_.between(1, 3) : extent;
  shape.erase(shape.begin(), shape.begin() + random_.between(0, length(shape) / 2));
  return source(Op::input, shape);
}

Id Generator::combination(Id x) {
  std::vector<Op> ops = plain_maps(false);
  ops.insert(ops.begin(), Op::add);  // Twice as often as the others.
  ops.push_back(Op::div);
  const Op op = random_.pick(ops);
  if (op == Op::div) return add(op, {x, number(random_.pick<double>({2, -3, 0.7}))});
  std::vector<Id> operands = {x, partner(x)};
  if (ir::info(op).min_operands == 3) operands.push_back(partner(x));
  if (random_.one_in(4)) std::swap(operands[0], operands[1]);
  return add(op, operands);
}

ir::Graph random_contraction(Random& random) { return Generator(random).generate(true, 0); }

ir::Graph random_linear_tail(Random& random) {
  return Generator(random, true).generate(true, random.between(1, 3));
}

ir::Graph random_graph(Random& random) {
  const bool with_contraction = !random.one_in(4);
  return Generator(random).generate(with_contraction, random.between(1, 7));
}

}  // namespace tailfuse::testing
