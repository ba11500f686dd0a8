// A pointwise op that gives integers or bools. A few elements at a time are widened to 64 bits, so
// that one loop for each op serves all types. Only logic keeps to bytes.
#include "cpu/routine/walk.h"
#include "math/integers.h"

namespace tailfuse::cpu {
namespace {

namespace formulas = math::integers;
using Whole = std::int64_t;

constexpr Index kChunk = 256;

template <class T>
using Chunks = std::array<const T*, 3>;

// Floats give only bools, which a compiler vectorises if they are as wide.
template <class T>
using Result = std::conditional_t<std::is_floating_point_v<T>, std::int32_t, T>;

template <auto kFormula, class T>
void over_chunk(const Chunks<T> x, Result<T>* __restrict out, Index count) {
  for (Index i = 0; i < count; ++i) {
    if constexpr (std::is_invocable_v<decltype(kFormula), T>) {
      out[i] = static_cast<T>(kFormula(x[0][i]));
    } else if constexpr (std::is_invocable_v<decltype(kFormula), T, T>) {
      out[i] = static_cast<Result<T>>(kFormula(x[0][i], x[1][i]));
    } else {
      out[i] = kFormula(x[0][i], x[1][i], x[2][i]);
    }
  }
}

template <class T>
using ChunkLoop = void (*)(Chunks<T>, Result<T>*, Index);

// NOLINTBEGIN(bugprone-macro-parentheses)
// clang-format off
template <class T>
ChunkLoop<T> comparison_loop(Op op) {
#define TAILFUSE_CASE(name) case Op::name: return over_chunk<formulas::name<T>, T>;
  switch (op) {
    TAILFUSE_CASE(equal) TAILFUSE_CASE(not_equal) TAILFUSE_CASE(less) TAILFUSE_CASE(less_equal)
    TAILFUSE_CASE(greater) TAILFUSE_CASE(greater_equal)
    default: fail(ir::info(op).name, " has no formula for integers");
  }
#undef TAILFUSE_CASE
}

// Null for any other op.
template <class T>
ChunkLoop<T> bitwise_loop(Op op) {
#define TAILFUSE_CASE(name) case Op::name: return over_chunk<formulas::name, T>;
  switch (op) {
    TAILFUSE_CASE(bitwise_and) TAILFUSE_CASE(bitwise_or) TAILFUSE_CASE(bitwise_xor) TAILFUSE_CASE(bitwise_not)
    default: return nullptr;
  }
#undef TAILFUSE_CASE
}

ChunkLoop<Whole> integer_loop(Op op) {
#define TAILFUSE_CASE(name) case Op::name: return over_chunk<formulas::name, Whole>;
  switch (op) {
    TAILFUSE_CASE(neg) TAILFUSE_CASE(abs) TAILFUSE_CASE(sign) TAILFUSE_CASE(relu) TAILFUSE_CASE(add)
    TAILFUSE_CASE(sub) TAILFUSE_CASE(mul) TAILFUSE_CASE(minimum) TAILFUSE_CASE(maximum)
    TAILFUSE_CASE(clamp) TAILFUSE_CASE(where) TAILFUSE_CASE(pow) TAILFUSE_CASE(floor_divide)
    TAILFUSE_CASE(trunc_divide) TAILFUSE_CASE(remainder) TAILFUSE_CASE(fmod)
    TAILFUSE_CASE(shift_left) TAILFUSE_CASE(shift_right)
    default: return ir::info(op).has(ir::kCompares) ? comparison_loop<Whole>(op) : bitwise_loop<Whole>(op);
  }
#undef TAILFUSE_CASE
}
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

class TypedMap final : public Routine {
 public:
  explicit TypedMap(const Job& job) : Routine(job) {
    std::vector<Axes> strides = {job.result_strides()};
    for (int i = 0; i < length(job.node.operands); ++i) {
      strides.push_back(job.broadcast_strides(i, job.node.shape));
      compares_floats_ |= job.operand(i).is_float() && job.operand(i).op != Op::constant;
    }
    walk_ = Walk(job.node.shape, strides);
  }

  void run() override {
    const Op op = job_.node.op;
    if (const auto loop = bitwise_loop<std::uint8_t>(op); loop && about(job_.node.dtype).bytes == 1)
      return run_with(loop);
    compares_floats_ ? run_with(comparison_loop<float>(op)) : run_with(integer_loop(op));
  }

 private:
  template <class T>
  void run_with(ChunkLoop<T> loop) const {
    walk_.run(job_.resources.threads(), [&](const Walk::Offsets& at, Index count) {
      std::array<std::array<T, kChunk>, 3> room;
      Chunks<T> x{};
      std::array<Result<T>, kChunk> y;
      for (Index first = 0; first < count; first += kChunk) {
        const Index some = std::min(kChunk, count - first);
        for (int i = 0; i < length(job_.node.operands); ++i)
          x[i] = load(i, at[i + 1] + first * walk_.step(i + 1), room[i].data(), first > 0, some);
        if (ir::divides(job_.node.op)) {
          const auto zero = std::find(x[1], x[1] + some, 0) - x[1];
          if (zero < some) job_.reject(x[0][zero], " is divided by 0");
        }
        loop(x, y.data(), some);
        store(y.data(), at[0] + first * walk_.step(0), some);
      }
    });
  }

  // Returns where they lie. `is_filled` says that `to` has the run's previous chunk.
  template <class T>
  const T* load(int i, Index offset, T* __restrict to, bool is_filled, Index count) const {
    const Node& operand = job_.operand(i);
    const Index step = walk_.step(i + 1);
    if (step == 0 && is_filled) return to;
    if (operand.op == Op::constant)
      return std::fill_n(to, count, static_cast<T>(operand.value)) - count;
    if (step == 1 && (operand.is_float() || operand.dtype == Dtype::int64))
      return job_.data<T>(i) + offset;
    with_storage(operand.dtype, [&]<class Stored>(Stored) {
      if constexpr (std::is_floating_point_v<Stored> == std::is_floating_point_v<T> &&
                    sizeof(Stored) <= sizeof(T)) {
        const Stored* const from = job_.data<Stored>(i) + offset;
        if (step == 0) {
          std::fill_n(to, count, *from);
        } else if (step == 1) {
          std::copy_n(from, count, to);
        } else {
          for (Index j = 0; j < count; ++j) to[j] = from[j * step];
        }
      }
    });
    if (operand.dtype != Dtype::boolean) return to;
    for (Index j = 0; j < count; ++j) to[j] = to[j] != 0 ? 1 : 0;
    return to;
  }

  template <class T>
  void store(const T* __restrict from, Index offset, Index count) const {
    const auto kept = static_cast<T>(job_.node.dtype == Dtype::boolean ? 1 : -1);
    const Index step = walk_.step(0);
    with_storage(job_.node.dtype, [&]<class Stored>(Stored) {
      Stored* const to = job_.result<Stored>() + offset;
      if (step == 1) {
        for (Index j = 0; j < count; ++j) to[j] = static_cast<Stored>(from[j] & kept);
      } else {
        for (Index j = 0; j < count; ++j) to[j * step] = static_cast<Stored>(from[j] & kept);
      }
    });
  }

  Walk walk_;
  bool compares_floats_ = false;
};

}  // namespace

std::unique_ptr<Routine> make_typed_map(const Job& job) { return std::make_unique<TypedMap>(job); }

}  // namespace tailfuse::cpu
