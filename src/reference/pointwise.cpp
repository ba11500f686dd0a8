#include <cmath>
#include <numbers>

#include "reference/reference.h"

namespace tailfuse::reference {
namespace {

// Unlike fmax and fmin, these keep a NaN.
double larger(double a, double b) { return std::isnan(a) || a > b ? a : b; }
double smaller(double a, double b) { return std::isnan(a) || a < b ? a : b; }

}  // namespace

double pointwise(Op op, double x, double a, double b) {
  using std::numbers::pi;
  using std::numbers::sqrt2;
  // clang-format off
  switch (op) {
    case Op::copy:        return x;
    case Op::neg:         return -x;
    case Op::abs:         return std::abs(x);
    case Op::sqrt:        return std::sqrt(x);
    case Op::rsqrt:       return 1 / std::sqrt(x);
    case Op::exp:         return std::exp(x);
    case Op::log:         return std::log(x);
    case Op::relu:        return larger(x, 0);
    case Op::sigmoid:     return 1 / (1 + std::exp(-x));
    case Op::tanh:        return std::tanh(x);
    case Op::silu:        return x / (1 + std::exp(-x));
    case Op::mish:        return x * std::tanh(std::log1p(std::exp(x)));
    case Op::gelu:        return x * std::erfc(-x / sqrt2) / 2;
    case Op::gelu_tanh:   return x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2;
    case Op::hardsigmoid: return smaller(larger(x + 3, 0), 6) / 6;
    case Op::hardswish:   return x * smaller(larger(x + 3, 0), 6) / 6;
    case Op::add:         return x + a;
    case Op::sub:         return x - a;
    case Op::mul:         return x * a;
    case Op::div:         return x / a;
    case Op::minimum:     return smaller(x, a);
    case Op::maximum:     return larger(x, a);
    case Op::leaky_relu:  return x > 0 ? x : a * x;
    case Op::elu:         return x > 0 ? x : a * std::expm1(x);
    case Op::hardshrink:  return std::abs(x) <= a ? 0 : x;
    case Op::threshold:   return x <= a ? b : x;
    case Op::clamp:       return smaller(larger(x, a), b);
    case Op::softplus:    return a * x > b ? x : std::log1p(std::exp(a * x)) / a;
    case Op::mul_add:     return x * a + b;
    case Op::sub_mul:     return (x - a) * b;
    default:              fail(ir::info(op).name, " is not pointwise");
  }
  // clang-format on
}

}  // namespace tailfuse::reference
