// The shapes of indexing, scans, masks, matmul and attention.
#include <cmath>

#include "ir/inference.h"

namespace tailfuse::ir {
namespace {

template <class Extent>
class SequenceInference : Inference<Extent> {
  using Base = Inference<Extent>;
  using Base::at_, Base::graph_, Base::node_;
  using Base::name, Base::operand, Base::pause, Base::reduce, Base::resolve_axes;
  using typename Base::Extents;

 public:
  using Base::Base;

  Extents shape() {
    if (node_.op == Op::matmul) return matmul();
    if (node_.op == Op::gather) return gather();
    if (first_indices(node_.op) > 0) return indexed();
    const auto paused = pause();
    switch (node_.op) {
      case Op::arange:
        return arange();
      case Op::full:
        return at_.shape;
      case Op::argmax:
      case Op::argmin:
        resolve_one_axis();
        [[fallthrough]];
      case Op::prod:
        return reduce();
      case Op::attention:
      case Op::attend:
        return attention();
      case Op::cumsum:
      case Op::cumprod:
        resolve_one_axis();
        break;
      case Op::triu:
      case Op::tril:
        require_matrices(0);
        spell_out_diagonal();
        break;
      case Op::roll:
        require(at_.shift.size() == at_.axes.size(), "shift has ", at_.shift.size(),
                " entries for ", at_.axes.size(), " axes");
        for (const Extent& shift : at_.shift) check_offset("shift", shift);
        [[fallthrough]];
      case Op::flip:
        require(!at_.axes.empty(), "axes is missing");
        resolve_axes();
        break;
      default:
        break;
    }
    return operand(0);
  }

 private:
  static void check_offset(const char* attribute, const Extent& value) {
    require(example(value) >= -kMaxElements && example(value) <= kMaxElements, attribute,
            " must be within 2^48 of 0, not ", value);
  }

  void resolve_one_axis() {
    require(at_.axes.size() == 1, "axes must have one entry, not ", at_.axes.size());
    resolve_axes();
  }

  void require_matrices(int i) const {
    require(operand(i).size() >= 2, name(i), " of shape ", operand(i), " must have rank 2 or more");
  }

  void spell_out_diagonal() {
    if (at_.diagonal.empty()) at_.diagonal = {0};
    require(at_.diagonal.size() == 1, "diagonal must have one entry, not ", at_.diagonal.size());
    check_offset("diagonal", at_.diagonal[0]);
  }

  Extents arange() {
    if (at_.start.empty()) at_.start = {0};
    if (at_.stride.empty()) at_.stride = {1};
    require(at_.shape.size() == 1 && at_.start.size() == 1 && at_.stride.size() == 1,
            "start, shape and stride must have one entry each");
    return at_.shape;
  }

  Extents gather() {
    const auto paused = pause();
    resolve_one_axis();
    const Extents& x = operand(0);
    const Extents& ids = operand(1);
    for (int axis = 0; axis < length(x); ++axis) {
      require(ids.size() == x.size() && (axis == at_.axes[0] || ids[axis] <= x[axis]), name(1),
              " of shape ", ids, " does not fit within ", name(0), " of shape ", x);
    }
    require_something_to_read(ids, 1);
    return ids;
  }

  void require_something_to_read(const Extents& result, int axes) const {
    for (Index axis = at_.axes[0]; axis < at_.axes[0] + axes; ++axis) {
      require(operand(0)[axis] > 0 || std::ranges::count(result, Extent{0}) > 0, "axis ", axis,
              " of ", name(0), " is empty, so every index is out of range");
    }
  }

  Extents indexed() {
    const int first = first_indices(node_.op);
    const int count = length(node_.operands) - first;
    const Extents& x = operand(0);
    const Extents ids = this->broadcast_from(first);
    const auto paused = pause();
    if (node_.op == Op::embedding) {
      require(x.size() == 2, name(0), " must have rank 2, not shape ", x);
      at_.axes = {0};
    }
    require(node_.op != Op::index_select || ids.size() == 1, name(1),
            " must have rank 1, not shape ", ids);
    resolve_one_axis();
    const Index axis = at_.axes[0];
    require(axis + count <= length(x), name(0), " of shape ", x, " has no ", count,
            " axes from axis ", axis, " on");
    Extents result(x.begin(), x.begin() + axis);
    result.insert(result.end(), ids.begin(), ids.end());
    result.insert(result.end(), x.begin() + axis + count, x.end());
    check_shape(result);
    require_something_to_read(result, count);
    if (node_.op != Op::index_put) return result;
    require_broadcast(1, result);
    return x;
  }

  void require_broadcast(int i, const Extents& whole) const {
    const Extents& own = operand(i);
    const auto fits = [](const Extent& a, const Extent& b) { return a == b || a == 1; };
    require(
        own.size() <= whole.size() && std::equal(own.rbegin(), own.rend(), whole.rbegin(), fits),
        name(i), " of shape ", own, " does not broadcast to ", whole);
  }

  Extents matmul() const {
    const Extents& a = operand(0);
    const Extents& b = operand(1);
    for (int i = 0; i < 2; ++i) require(!operand(i).empty(), name(i), " must have rank 1 or more");
    const auto leading = [](const Extents& all) {
      return Extents(all.begin(), all.end() - std::min(length(all), 2));
    };
    Extents result = leading(a);
    this->broadcast_into(result, 1, leading(b));
    const auto paused = pause();
    const Extent& rows = b[std::max(length(b) - 2, 0)];
    require(a.back() == rows, name(0), " has ", a.back(), " columns but ", name(1), " has ", rows,
            " rows");
    if (a.size() > 1) result.push_back(a.end()[-2]);
    if (b.size() > 1) result.push_back(b.back());
    return result;
  }

  Extents attention() {
    const Extents& q = operand(0);
    const Extents& k = operand(1);
    const Extents& v = operand(2);
    require_matrices(0);
    for (int i = 1; i < 3; ++i) {
      const Extents& own = operand(i);
      require(own.size() == q.size(), name(0), " has rank ", q.size(), " but ", name(i),
              " has rank ", own.size());
      for (int axis = 0; axis < length(q) - 2; ++axis) {
        const bool is_shared = axis == length(q) - 3 && own[axis] > 0 && q[axis] % own[axis] == 0;
        require(own[axis] == q[axis] || own[axis] == 1 || is_shared, name(i), " of shape ", own,
                " does not serve ", name(0), " of shape ", q, " on axis ", axis);
      }
    }
    require(q.back() == k.back(), name(0), " has ", q.back(), " features but ", name(1), " has ",
            k.back());
    require(q.back() > 0, name(0), " of shape ", q, " has no features");
    require(k.end()[-2] == v.end()[-2], name(1), " has ", k.end()[-2], " keys but ", name(2),
            " has ", v.end()[-2], " values");
    require(at_.scale.size() <= 1, "scale must have one entry, not ", at_.scale.size());
    require(at_.scale.empty() || std::isfinite(at_.scale[0]), "scale must be finite");
    require(at_.causal || at_.diagonal.empty() || is_one(at_.diagonal[0] + 1),
            "diagonal needs causal=true");
    if (at_.causal) spell_out_diagonal();
    Extents result = q;
    result.back() = k.end()[-2];
    check_shape(result);
    for (int i = Scoring::kFirstSide; i < length(node_.operands); ++i) require_broadcast(i, result);
    result.back() = v.back();
    return result;
  }
};

}  // namespace

template <class Extent>
std::vector<Extent> sequence_shape(const BasicGraph<Extent>& graph, BasicNode<Extent>& node) {
  return SequenceInference<Extent>(graph, node).shape();
}

template Shape sequence_shape(const BasicGraph<Index>&, Node&);
template Sizes sequence_shape(const TracedGraph&, TracedNode&);

}  // namespace tailfuse::ir
