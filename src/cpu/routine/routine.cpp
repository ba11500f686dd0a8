#include "cpu/routine/routine.h"

#include "math/integers.h"

namespace tailfuse::cpu {
namespace {

// An arange, or the one element of a `full`.
class Source final : public Routine {
 public:
  using Routine::Routine;

  void run() override {
    namespace exact = math::integers;
    const Node& node = job_.node;
    const Attributes& at = node.attributes;
    if (node.op == Op::full)
      return with_storage(node.dtype,
                          [&]<class T>(T) { *job_.result<T>() = static_cast<T>(at.fill); });
    Index* const out = job_.result<Index>();
    const Index stride = job_.result_strides()[0];
    for (Index i = 0; i < node.shape[0]; ++i)
      out[i * stride] = exact::add(at.start[0], exact::mul(i, at.stride[0]));
  }
};

}  // namespace

Axes Job::broadcast_strides(int i, const Shape& shape) const {
  const Shape& own = operand(i).shape;
  Axes result(shape.size(), 0);
  for (int back = 1; back <= length(own); ++back) {
    if (own.end()[-back] > 1) result.end()[-back] = strides(i).end()[-back];
  }
  return result;
}

std::unique_ptr<Routine> make_routine(const Job& job) {
  const Op op = job.node.op;
  if (job.node.operands.empty()) return std::make_unique<Source>(job);
  if (op == Op::cast || op == Op::copy) return make_cast(job);
  if (job.node.kind() == Kind::map) return make_typed_map(job);
  if (ir::first_indices(op) > 0) return make_indexing(job);
  if (op == Op::interpolate) return make_interpolation(job);
  if (op == Op::weight_gradient) return make_weight_gradient(job);
  if (op == Op::max_pool_gradient) return make_max_pool_gradient(job);
  return op == Op::attend ? make_attention(job) : make_along_axis(job);
}

}  // namespace tailfuse::cpu
