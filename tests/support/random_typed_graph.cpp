#include <cmath>

#include "support/random_graph.h"
#include "support/typed_generator.h"

namespace tailfuse::testing {
namespace {

std::vector<Op> maps_where(bool (*holds)(const ir::OpInfo&)) {
  std::vector<Op> ops;
  for (const ir::OpInfo& row : ir::all_ops()) {
    if (row.kind == Kind::map && holds(row)) ops.push_back(row.op);
  }
  return ops;
}

bool compares(const ir::OpInfo& row) { return row.has(ir::kCompares); }
bool is_new_on_floats(const ir::OpInfo& row) { return row.maps_floats() && row.has(ir::kFormat3); }
bool takes_integers(const ir::OpInfo& row) { return row.has(ir::kIntegers) && row.op != Op::where; }
bool takes_bools(const ir::OpInfo& row) { return row.has(ir::kBools) && row.op != Op::where; }

}  // namespace

ir::Graph TypedGenerator::generate_mixed() && {
  const Index rank = random_.between(0, 4);
  Shape shape = list(static_cast<int>(rank), 1, rank > 3 ? 7 : rank > 2 ? 10 : 36);
  if (rank > 2) shape[0] = random_.between(1, 3);
  if (rank > 0 && random_.one_in(12)) shape[random_.between(0, rank - 1)] = 0;
  values_.push_back(typed_source(random_.one_in(2) ? Dtype::float32 : any_type(), shape));
  if (random_.one_in(2)) attempt([&] { return contraction(values_[0]); });
  add_ops(random_.between(1, 6));
  return finish();
}

void TypedGenerator::add_ops(Index count) {
  while (count > 0) {
    const Id x = random_.one_in(5) ? random_.pick(values_) : values_.back();
    count -= attempt([&] { return mixed_op(x); }) ? 1 : 0;
  }
}

ir::Graph TypedGenerator::finish() {
  graph_.add_output(values_.back());
  while (random_.one_in(3)) graph_.add_output(random_.pick(values_));
  return std::move(graph_);
}

Id TypedGenerator::mixed_op(Id x) {
  // clang-format off
  switch (random_.between(0, 21)) {
    case 0: case 1: case 2: return any_op(random_.one_in(2) ? x : as_floats(x));
    case 3:                 return contraction(as_floats(x));
    case 4:                 return random_.one_in(2) ? view(x) : slice(x);
    case 5: case 6: case 7: return float_map(as_floats(x));
    case 8: case 9:         return choice(x);
    case 10:                return as(any_type(), x);
    case 11: case 12:       return indexing(x);
    case 13: case 14:       return along_axes(x);
    case 15:                return rearrangement(x);
    case 16:                return interpolation(as_floats(x));
    case 17:                return random_.one_in(3) ? attention(as_floats(x)) : product(as_floats(x));
    case 18:                return mask_for(x);
    default:                return integer_map(graph_[x].is_float() ? as(any_type(), x) : x);
  }
  // clang-format on
}

// The tests of 16 bits give those to a graph afterwards.
Dtype TypedGenerator::any_type() {
  return random_.pick<Dtype>(
      {Dtype::float32, Dtype::int64, Dtype::int32, Dtype::uint8, Dtype::boolean});
}

Id TypedGenerator::typed_source(Dtype dtype, const Shape& shape, ir::Draw draw) {
  return graph_.add({.op = !values_.empty() && random_.one_in(3) ? Op::param : Op::input,
                     .attributes = {.shape = shape, .dtype = dtype},
                     .draw = std::move(draw)});
}

Shape TypedGenerator::narrowed(Shape shape) {
  if (random_.one_in(3)) return shape;
  for (Index& extent : shape) extent = random_.one_in(3) ? 1 : extent;
  if (random_.one_in(2))
    shape.erase(shape.begin(), shape.begin() + random_.between(0, length(shape)));
  return shape;
}

Id TypedGenerator::as(Dtype dtype, Id x) {
  if (graph_[x].is_float() && random_.one_in(2)) x = add(Op::mul, {x, number(3)});
  return add(Op::cast, {x}, {.dtype = dtype});
}

// Of a size that layers can take.
Id TypedGenerator::as_floats(Id x) {
  if (graph_[x].is_float()) return x;
  if (graph_[x].dtype != Dtype::boolean) x = add(Op::fmod, {x, number(5)});
  return add(Op::cast, {x});
}

// A number or a tensor of its type, which broadcasts to it.
Id TypedGenerator::companion(Id x) {
  const Dtype dtype = graph_[x].dtype;
  const DtypeInfo& type = about(dtype);
  const Shape shape = narrowed(graph_[x].shape);
  const auto some_number = [&] {
    if (dtype == Dtype::float32) return static_cast<double>(random_.between(-8, 8)) / 8;
    if (random_.one_in(5)) return random_.one_in(2) ? type.least : type.most;
    return std::clamp(static_cast<double>(random_.between(-3, 7)), type.least, type.most);
  };
  switch (random_.between(0, 6)) {
    case 0:
    case 1:
      return number(some_number());
    case 2:
      return add(Op::full, {}, {.shape = shape, .fill = some_number(), .dtype = dtype});
    case 3:
      if (const Id other = random_.pick(values_);
          other != x && graph_[other].dtype == dtype && graph_[other].shape == graph_[x].shape)
        return other;
      return add(Op::broadcast, {typed_source(dtype, Shape(graph_[x].rank(), 1))},
                 {.shape = graph_[x].shape});
    default:
      return typed_source(dtype, shape);
  }
}

// Bools that broadcast to it.
Id TypedGenerator::mask_for(Id x) {
  const Shape shape = graph_[x].shape;
  switch (random_.between(0, 7)) {
    case 0:
      return typed_source(Dtype::boolean, narrowed(shape));
    case 1:
      return positions_mask(shape);
    case 2:
      return add(Op::bitwise_not, {mask_for(x)});
    case 3: {
      const Id first = mask_for(x);
      return add(random_.pick<Op>({Op::bitwise_and, Op::bitwise_or, Op::bitwise_xor, Op::less}),
                 {first, mask_for(x)});
    }
    case 4:
      x = typed_source(any_type(), narrowed(shape));
      if (random_.one_in(2)) return add(Op::cast, {x}, {.dtype = Dtype::boolean});
      [[fallthrough]];
    default:
      return add(random_.pick(maps_where(compares)), {x, companion(x)});
  }
}

// It compares rows with columns, at times where floats could not tell them apart.
Id TypedGenerator::positions_mask(const Shape& shape) {
  require(shape.size() > 1, "too few axes");
  const auto far = random_.pick<Index>({0, 0, 0, (1 << 24) - 9, Index{1} << 40});
  const auto range = [&](Index count) {
    return add(Op::arange, {},
               {.stride = {random_.pick<Index>({1, 1, 2, -1})},
                .shape = {count},
                .start = {far + random_.between(-2, 2)}});
  };
  const Index count = shape.end()[-2];
  const Id rows = add(Op::reshape, {range(count)}, {.shape = {count, 1}});
  const Id columns = range(shape.back());
  const Op op = random_.pick(maps_where(compares));
  if (random_.one_in(2)) return add(op, {columns, rows});
  return add(op,
             {add(Op::sub, {columns, rows}), number(static_cast<double>(random_.between(-2, 2)))});
}

Id TypedGenerator::indices(const Shape& shape, Index extent, bool may_be_negative) {
  const Dtype dtype = random_.one_in(2) ? Dtype::int64 : Dtype::int32;
  const auto end = static_cast<double>(std::max<Index>(extent, 1));
  if (random_.one_in(2))
    return typed_source(dtype, shape, {"uniform", may_be_negative ? -end : 0, end});
  const auto has_shape = [&](Id id) { return graph_[id].shape == shape; };
  const auto found = std::ranges::find_if(values_, has_shape);
  const Id any = as(dtype, found != values_.end() ? *found : typed_source(any_type(), shape));
  return add(may_be_negative ? Op::fmod : Op::remainder, {any, number(end)});
}

// Mostly away from where the op has no value, or no bounded slope.
Id TypedGenerator::float_map(Id x) {
  const Op op = random_.pick(maps_where(is_new_on_floats));
  const auto positive = [&](Id y) { return add(Op::add, {add(Op::abs, {y}), number(0.25)}); };
  if (ir::divides(op)) {
    return add(op, {x, random_.one_in(2) ? number(random_.pick<double>({1, -0.75, 3}))
                                         : positive(source(Op::input, narrowed(graph_[x].shape)))});
  }
  if (op == Op::pow) {
    if (random_.one_in(3)) return add(op, {x, number(random_.pick<double>({0, 2, 3}))});
    const Id base = positive(x);
    return add(op, {base, companion(x)});
  }
  if (random_.one_in(6)) return add(op, {x});
  return add(op, {op == Op::tan     ? add(Op::tanh, {x})
                  : op == Op::log1p ? add(Op::abs, {x})
                  : op == Op::expm1 ? add(Op::minimum, {x, number(2)})
                                    : x});
}

Id TypedGenerator::integer_map(Id x) {
  require(!graph_[x].is_float(), "floats");
  const Op op =
      random_.pick(maps_where(graph_[x].dtype == Dtype::boolean ? takes_bools : takes_integers));
  std::vector<Id> operands = {x};
  while (length(operands) < ir::info(op).min_operands) operands.push_back(companion(x));
  if (operands.size() > 1 && random_.one_in(4)) std::swap(operands[0], operands[1]);
  if (ir::divides(op)) {
    Id& divisor = operands[1];
    divisor = add(Op::where, {add(Op::equal, {divisor, number(0)}), number(3), divisor});
    if (random_.one_in(4)) divisor = number(random_.pick<double>({-1, 2, -7}));
  }
  return add(op, operands);
}

Id TypedGenerator::choice(Id x) {
  std::vector<Id> operands = {mask_for(x), x, companion(x)};
  if (random_.one_in(5)) operands[1] = companion(x);
  if (random_.one_in(2)) std::swap(operands[1], operands[2]);
  return add(Op::where, operands);
}

Id TypedGenerator::indexing(Id x) {
  const Shape shape = graph_[x].shape;
  const Op op =
      random_.pick<Op>({Op::embedding, Op::index_select, Op::gather, Op::index, Op::index_put});
  if (op == Op::embedding) {
    const Shape size = list(2, 1, 20);
    if (shape.size() == 2 && random_.one_in(2))
      return add(op, {x, indices(list(2, 1, 4), shape[0], false)});
    const Id table = typed_source(random_.one_in(3) ? any_type() : Dtype::float32, size);
    return add(op, {table, indices(shape, size[0], false)});
  }
  const Index axis = random_.between(0, length(shape) - 1);
  Attributes at{.axes = {random_.one_in(3) ? axis - length(shape) : axis}};
  if (op == Op::index_select || op == Op::gather) {
    Shape picks = shape;
    for (Index& extent : picks) extent = random_.one_in(4) ? random_.between(0, extent) : extent;
    picks[axis] = random_.between(1, 9);
    return add(op, {x, indices(op == Op::gather ? picks : Shape{picks[axis]}, shape[axis], false)},
               at);
  }
  const Shape picks = list(static_cast<int>(random_.between(0, 2)), random_.one_in(9) ? 0 : 1, 5);
  std::vector<Id> operands = {x};
  const Index end = random_.between(axis + 1, length(shape));
  for (Index each = axis; each < end; ++each)
    operands.push_back(indices(narrowed(picks), shape[each], true));
  const Id read = add(Op::index, operands, at);
  if (op == Op::index) return read;
  operands.insert(
      operands.begin() + 1,
      random_.one_in(4) ? read : typed_source(graph_[x].dtype, narrowed(graph_[read].shape)));
  at.accumulate = random_.one_in(2);
  return add(op, operands, at);
}

Id TypedGenerator::along_axes(Id x) {
  const Op op = random_.pick<Op>(
      {Op::sum, Op::prod, Op::max, Op::min, Op::argmax, Op::argmin, Op::cumsum, Op::cumprod});
  const int rank = graph_[x].rank();
  const bool takes_several = op == Op::sum || op == Op::prod || op == Op::max || op == Op::min;
  if (graph_[x].is_float() && (op == Op::prod || op == Op::cumprod))
    x = add(Op::clamp, {x, number(-1.25), number(1.25)});
  return add(op, {x},
             {.axes = takes_several ? some_axes(rank) : Shape{random_.between(-rank, rank - 1)},
              .keepdim = ir::info(op).takes("keepdim") && random_.one_in(2)});
}

Id TypedGenerator::rearrangement(Id x) {
  const Op op = random_.pick<Op>({Op::triu, Op::tril, Op::flip, Op::roll, Op::concat});
  if (op == Op::triu || op == Op::tril) return add(op, {x}, {.diagonal = list(1, -4, 4)});
  if (op == Op::concat) {
    Shape shape = graph_[x].shape;
    const Index axis = random_.between(0, length(shape) - 1);
    shape[axis] = random_.between(0, 5);
    const Id other = typed_source(graph_[x].dtype, shape);
    return add(op, random_.one_in(2) ? std::vector{x, other} : std::vector{other, x, x},
               {.axes = {axis}});
  }
  const Shape axes = some_axes(graph_[x].rank());
  return add(op, {x}, {.axes = axes, .shift = list(op == Op::roll ? length(axes) : 0, -12, 12)});
}

Id TypedGenerator::interpolation(Id x) {
  const Shape& shape = graph_[x].shape;
  Attributes at{.align_corners = random_.one_in(3)};
  const bool has_scale = random_.one_in(2);
  for (Index back = random_.between(1, std::min(length(shape), 3)); back > 0; --back) {
    const auto scale = random_.pick<double>({0.5, 0.8, 1, 1.1, 1.5, 2, 3});
    at.shape.push_back(static_cast<Index>(static_cast<double>(shape.end()[-back]) * scale));
    if (has_scale) at.scale.push_back(scale);
  }
  return add(random_.one_in(2) ? Op::upsample_linear : Op::upsample_cubic, {x}, at);
}

ir::Graph random_typed_graph(Random& random) { return TypedGenerator(random).generate_mixed(); }

ir::Graph with_narrow_ends(const ir::Graph& graph, Dtype dtype, Random& random) {
  ir::Graph result;
  std::vector<Id> moved;
  const auto cast = [&](Id id, Dtype to) {
    return result.add_checked({.op = Op::cast, .operands = {id}, .attributes = {.dtype = to}});
  };
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    for (Id& operand : node.operands) operand = moved[operand];
    const bool narrows = node.kind() == Kind::source && node.is_float() && !random.one_in(5);
    if (narrows) node.attributes.dtype = dtype;
    const Id made = result.add(std::move(node));
    moved.push_back(narrows ? cast(made, Dtype::float32) : made);
  }
  for (const Id id : graph.outputs())
    result.add_output(graph[id].is_float() && !random.one_in(5) ? cast(moved[id], dtype)
                                                                : moved[id]);
  return result;
}

}  // namespace tailfuse::testing
