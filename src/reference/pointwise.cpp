#include <cmath>
#include <numbers>

#include "reference/reference.h"

namespace tailfuse::reference {
namespace {

// Unlike fmax and fmin, these keep a NaN.
double larger(double a, double b) { return std::isnan(a) || a > b ? a : b; }
double smaller(double a, double b) { return std::isnan(a) || a < b ? a : b; }

// Whether x / y lies below its whole part.
bool is_below(double x, double y) { return std::abs(std::fmod(x, y)) > 0 && (x < 0) != (y < 0); }

Long power(Long x, Long y) {
  if (y < 0) return x == 1 || x == -1 ? power(x, -y) : 0;
  if (y == 0) return 1;
  const Long half = power(x, y / 2);
  return static_cast<Index>(static_cast<Index>(half * half) * (y % 2 == 1 ? x : 1));
}

}  // namespace

Index narrowed(Long value, Dtype dtype) {
  if (dtype == Dtype::boolean) return value != 0 ? 1 : 0;
  if (dtype == Dtype::uint8) return static_cast<std::uint8_t>(value);
  return dtype == Dtype::int32 ? static_cast<std::int32_t>(value) : static_cast<Index>(value);
}

Long pointwise_whole(Op op, Long x, Long a, Long b) {
  require(!ir::divides(op) || a != 0, ir::info(op).name, ": ", static_cast<Index>(x),
          " is divided by 0");
  const auto remainder = [&] { return (x % a + a) % a; };
  // clang-format off
  switch (op) {
    case Op::copy:         return x;
    case Op::neg:          return -x;
    case Op::abs:          return x < 0 ? -x : x;
    case Op::sign:         return std::clamp<Long>(x, -1, 1);
    case Op::relu:         return std::max<Long>(x, 0);
    case Op::add:          return x + a;
    case Op::sub:          return x - a;
    case Op::mul:          return x * a;
    case Op::minimum:      return std::min(x, a);
    case Op::maximum:      return std::max(x, a);
    case Op::clamp:        return std::min(std::max(x, a), b);
    case Op::pow:          return power(x, a);
    case Op::floor_divide: return (x - remainder()) / a;
    case Op::trunc_divide: return x / a;
    case Op::remainder:    return remainder();
    case Op::fmod:         return x % a;
    case Op::where:        return x != 0 ? a : b;
    case Op::bitwise_and:  return x & a;
    case Op::bitwise_or:   return x | a;
    case Op::bitwise_xor:  return x ^ a;
    case Op::bitwise_not:  return -x - 1;
    case Op::shift_left:   return a >= 0 && a < 64 ? x * (Long{1} << a) : 0;
    case Op::shift_right:  return x >> (a >= 0 && a < 64 ? a : 64);
    default:               return static_cast<Long>(pointwise(op, x < a ? -1 : x > a ? 1 : 0, 0));
  }
  // clang-format on
}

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
    case Op::sin:         return std::sin(x);
    case Op::cos:         return std::cos(x);
    case Op::tan:         return std::tan(x);
    case Op::atan:        return std::atan(x);
    case Op::erf:         return std::erf(x);
    case Op::log1p:       return std::log1p(x);
    case Op::expm1:       return std::expm1(x);
    case Op::floor:       return std::floor(x);
    case Op::ceil:        return std::ceil(x);
    case Op::round:       return std::nearbyint(x);
    case Op::trunc:       return std::trunc(x);
    case Op::sign:        return x > 0 ? 1 : x < 0 ? -1 : 0;
    case Op::pow:         return std::pow(x, a);
    case Op::floor_divide: return a == 0 ? x / a : std::nearbyint((x - std::fmod(x, a)) / a) - (is_below(x, a) ? 1 : 0);
    case Op::trunc_divide: return std::trunc(x / a);
    case Op::remainder:   return std::fmod(x, a) + (is_below(x, a) ? a : 0);
    case Op::fmod:        return std::fmod(x, a);
    case Op::equal:       return x == a ? 1 : 0;
    case Op::not_equal:   return x != a ? 1 : 0;
    case Op::less:        return x < a ? 1 : 0;
    case Op::less_equal:  return x <= a ? 1 : 0;
    case Op::greater:     return x > a ? 1 : 0;
    case Op::greater_equal: return x >= a ? 1 : 0;
    case Op::where:       return x != 0 ? a : b;
    case Op::to_bfloat16: return rounded_to(Dtype::bfloat16, x);
    case Op::to_float16:  return rounded_to(Dtype::float16, x);
    case Op::mul_add:     return x * a + b;
    case Op::sub_mul:     return (x - a) * b;
    case Op::gelu_slope:  return std::erfc(-x / std::numbers::sqrt2) / 2 + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
    case Op::pass_above:  return a <= b ? 0 : x;
    case Op::leak_below:  return a > 0 ? x : x * b;
    default:              fail(ir::info(op).name, " is not pointwise");
  }
  // clang-format on
}

}  // namespace tailfuse::reference
