#include "ir/op.h"

#include <array>
#include <string>

namespace tailfuse::ir {
namespace {

constexpr std::array kOps = std::to_array<OpInfo>({
#define TAILFUSE_ROW(name, operands, cost, flags) \
  {Op::name, #name, Kind::map, operands, operands, "", cost, flags},
    TAILFUSE_MAP_OPS(TAILFUSE_ROW)
#undef TAILFUSE_ROW
    // clang-format off
    {Op::input,             "input",             Kind::source,      0, 0, "shape", 0, kInternal},
    {Op::param,             "param",             Kind::source,      0, 0, "shape", 0, kInternal},
    {Op::constant,          "constant",          Kind::constant,    0, 0, "", 0, kInternal},
    {Op::reshape,           "reshape",           Kind::view,        1, 1, "shape"},
    {Op::permute,           "permute",           Kind::view,        1, 1, "axes"},
    {Op::broadcast,         "broadcast",         Kind::view,        1, 1, "shape"},
    {Op::slice,             "slice",             Kind::view,        1, 1, "start shape stride"},
    {Op::concat,            "concat",            Kind::join,        1, 1024, "axes"},
    {Op::pad,               "pad",               Kind::gather,      1, 1, "before after fill"},
    {Op::reflect_pad,       "reflect_pad",       Kind::gather,      1, 1, "before after"},
    {Op::replicate_pad,     "replicate_pad",     Kind::gather,      1, 1, "before after"},
    {Op::circular_pad,      "circular_pad",      Kind::gather,      1, 1, "before after"},
    {Op::upsample,          "upsample",          Kind::gather,      1, 1, "shape"},
    {Op::linear,            "linear",            Kind::contraction, 2, 3, ""},
    {Op::conv,              "conv",              Kind::contraction, 2, 3, "stride padding dilation groups"},
    {Op::conv_transpose,    "conv_transpose",    Kind::contraction, 2, 3, "stride padding output_padding dilation groups"},
    {Op::sum,               "sum",               Kind::reduce,      1, 1, "axes keepdim", 2},
    {Op::mean,              "mean",              Kind::reduce,      1, 1, "axes keepdim", 2},
    {Op::max,               "max",               Kind::reduce,      1, 1, "axes keepdim", 3},
    {Op::min,               "min",               Kind::reduce,      1, 1, "axes keepdim", 3},
    {Op::centred_variance,  "centred_variance",  Kind::reduce,      2, 2, "axes keepdim", 4, kInternal},
    {Op::centred_sum_exp,   "centred_sum_exp",   Kind::reduce,      2, 2, "axes keepdim", 18, kInternal},
    {Op::max_pool,          "max_pool",          Kind::window,      1, 1, "window stride padding dilation ceil_mode", 3},
    {Op::min_pool,          "min_pool",          Kind::window,      1, 1, "window stride padding dilation ceil_mode", 3, kInternal},
    {Op::avg_pool,          "avg_pool",          Kind::window,      1, 1, "window stride padding ceil_mode count_include_pad"},
    {Op::adaptive_avg_pool, "adaptive_avg_pool", Kind::window,      1, 1, "shape"},
    {Op::adaptive_max_pool, "adaptive_max_pool", Kind::window,      1, 1, "shape", 3},
    {Op::span_sum,          "span_sum",          Kind::window,      1, 1, "axes window padding stride", 2, kInternal},
    {Op::variance,          "variance",          Kind::composite,   1, 1, "axes keepdim"},
    {Op::logsumexp,         "logsumexp",         Kind::composite,   1, 1, "axes keepdim"},
    {Op::softmax,           "softmax",           Kind::composite,   1, 1, "axes"},
    {Op::log_softmax,       "log_softmax",       Kind::composite,   1, 1, "axes"},
    {Op::layer_norm,        "layer_norm",        Kind::composite,   1, 3, "axes eps"},
    {Op::group_norm,        "group_norm",        Kind::composite,   1, 3, "groups eps"},
    {Op::instance_norm,     "instance_norm",     Kind::composite,   1, 3, "eps"},
    {Op::batch_norm,        "batch_norm",        Kind::composite,   1, 3, "eps"},
    // clang-format on
});

constexpr bool rows_follow_the_enum() {
  for (std::size_t i = 0; i < kOps.size(); ++i) {
    if (static_cast<std::size_t>(kOps[i].op) != i) return false;
  }
  return true;
}
static_assert(rows_follow_the_enum());

}  // namespace

bool OpInfo::takes(std::string_view attribute) const {
  return (' ' + std::string(attributes) + ' ').find(' ' + std::string(attribute) + ' ') !=
         std::string::npos;
}

std::span<const OpInfo> all_ops() { return kOps; }

const OpInfo& info(Op op) { return kOps[static_cast<std::size_t>(op)]; }

std::optional<Op> find_op(std::string_view name) {
  for (const OpInfo& row : kOps) {
    if (row.name == name && (row.flags & kInternal) == 0) return row.op;
  }
  return std::nullopt;
}

}  // namespace tailfuse::ir
