#include "cuda/codegen/module.h"

#include <array>
#include <bit>
#include <cmath>
#include <iomanip>

#include "cuda/schedule/storage.h"
#include "cuda/schedule/views.h"
#include "ir/deciding.h"

namespace tailfuse::cuda {
namespace {

template <class... Fields>
std::string braces(const char* type, const Fields&... fields) {
  return concat(type, "{", join(std::vector{concat(std::boolalpha, fields)...}), "}");
}

}  // namespace

ModuleWriter::ModuleWriter(const plan::Plan& plan, const Policy& policy,
                           const std::vector<std::string>& headers)
    : plan_(plan), policy_(policy), decides_(ir::deciding_nodes(plan.graph)) {
  for (const std::string& header : headers)
    declare(concat("#include \"cuda/kernels/", header, "\""));
  declare("\nnamespace tailfuse::cuda {\n");
}

int ModuleWriter::slot_of(Id id) {
  const plan::Placement& place = plan_.placements[id];
  std::vector<Binding>& slots = module_.slots;
  const Index offset = place.offset * about(stored_type(plan_, id)).bytes;
  const auto is_it = [&](const Binding& slot) {
    return slot.buffer == place.buffer && slot.offset == offset;
  };
  const auto slot = std::ranges::find_if(slots, is_it) - slots.begin();
  if (slot == length(slots)) slots.push_back({.buffer = place.buffer, .offset = offset});
  return static_cast<int>(slot);
}

View ModuleWriter::bound(View view, Id id) {
  view.slot = slot_of(id);
  view.aligned = is_aligned(plan_, id, policy_);
  view.format = format_of(plan_, id);
  return view;
}

Convolution ModuleWriter::convolution(const Node& node) {
  Convolution conv = describe_convolution(plan_, node);
  conv.x = bound(conv.x, node.operands[0]);
  conv.w.slot = slot_of(node.operands[1]);
  return conv;
}

int ModuleWriter::add_scratch(Index bytes) {
  module_.slots.push_back({.scratch_bytes = bytes});
  return length(module_.slots) - 1;
}

std::string ModuleWriter::add_check(Id id, const std::string& before, const std::string& after) {
  const Node& node = plan_.graph[id];
  if (module_.rejections_slot < 0) module_.rejections_slot = add_scratch(0);
  module_.complaints.push_back(
      {concat(node.name, node.name.empty() ? "" : ": ", ir::info(node.op).name, ": ", before),
       after});
  return concat("slot<Rejection>(args, ", module_.rejections_slot, "), ",
                module_.complaints.size() - 1);
}

std::string ModuleWriter::tensor(Id id) { return tensor(id, broadcast_strides(plan_, id)); }

std::string ModuleWriter::tensor(Id id, const Shape& strides) {
  const Dtype dtype = plan_.graph[id].dtype;
  return tensor_type(slot_of(id), strides,
                     has_16_bits(dtype) ? concat("Stored<", literal(format_of(plan_, id)), ">")
                                        : element_type(dtype));
}

std::string ModuleWriter::map(Id id, const std::vector<std::string>& operands) const {
  const Op op = plan_.graph[id].op;
  const bool is_exact = decides_[id] && (op == Op::mul || op == Op::div || op == Op::sqrt);
  return concat(is_exact ? "exact::" : "ops::", ir::info(op).name, "(", join(operands), ")");
}

void ModuleWriter::add_kernel(Launch launch, const std::string& body) {
  const auto is_taken = [&](const Launch& other) { return other.entry == launch.entry; };
  launch.entry.insert(0, "tailfuse_");
  if (std::ranges::any_of(module_.launches, is_taken))
    launch.entry += concat('_', module_.launches.size());
  declare(concat(launch.wants_all_registers ? "\nTAILFUSE_WIDE_KERNEL(" : "\nTAILFUSE_KERNEL(",
                 launch.entry, ", ", launch.threads, ") {\n  if (is_shut(args)) return;\n", body,
                 "}"));
  module_.launches.push_back(std::move(launch));
}

Module ModuleWriter::finish(std::string packing) && {
  require(length(module_.slots) <= kMostSlots, "a CUDA kernel would need ", module_.slots.size(),
          " pointers, but may have ", kMostSlots);
  declare("\n}  // namespace tailfuse::cuda");
  module_.packing = std::move(packing);
  return std::move(module_);
}

Index blocks_for(Index threads) { return std::min<Index>(ceil_div(threads, kPlainBlock), 1 << 14); }

std::string literal(float value) {
  if (value != 0 && !std::isnormal(value))
    return concat("Real::from_bits(", std::bit_cast<unsigned>(value), "U)");
  return concat("Real(", std::showpoint, std::setprecision(9), value, "f)");
}

std::string literal(Rounding rounding) {
  constexpr std::array kNames = {"none", "even", "away", "truncate", "bfloat16", "float16"};
  return concat("Rounding::", kNames.at(static_cast<int>(rounding)));
}

std::string literal(Format format) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "cast_to_bfloat16",
                                 "cast_to_float16"};
  return concat("Format::", kNames.at(static_cast<int>(format)));
}

std::string literal(const Axes& axes) {
  return braces("Axes", axes.n, axes.c, axes.d, axes.h, axes.w);
}

std::string literal(const View& view) {
  return braces("View", view.slot, literal(view.extent), literal(view.stride), view.aligned,
                literal(view.format));
}

std::string literal(const Slide& slide) {
  return braces("Slide", slide.transposed, slide.input, slide.output, slide.kernel, slide.stride,
                slide.padding, slide.dilation);
}

std::string literal(const Convolution& conv) {
  return braces("Convolution", literal(conv.x), literal(conv.w), literal(conv.d), literal(conv.h),
                literal(conv.width), conv.w_group_stride);
}

std::string literal(const Layout& layout) {
  const Wrap& wrap = layout.wrap;
  return braces(
      "Layout", layout.depth, layout.rows, layout.groups, layout.run, layout.copies,
      literal(layout.extent),
      braces("Wrap", wrap.pitch, wrap.planes, wrap.rows, wrap.plane_phases, wrap.row_phases));
}

std::string literal(const Patch& patch) {
  return braces("Patch", patch.first_plane, patch.first_row, patch.first_column, patch.planes,
                patch.rows, patch.phases, patch.octets, patch.pitch, patch.blanks);
}

std::string literal(const Pipeline& pipe) {
  return braces("Pipeline", pipe.core == Core::wgmma ? "Core::wgmma" : "Core::mma",
                literal(pipe.rounding), pipe.split, pipe.converts, pipe.consumers, pipe.alternate,
                pipe.teams, pipe.team_warps, pipe.staging_bytes, pipe.stages, pipe.stage_bytes,
                pipe.resident_bytes, pipe.chunks, pipe.chunks_per_flush, pipe.sets, pipe.columns);
}

std::string whole_literal(Index value) {
  return concat("Long(", static_cast<std::uint64_t>(value), "ULL)");
}

const char* element_type(Dtype dtype) {
  constexpr std::array kNames = {"float", "Long", "int", "unsigned char", "bool"};
  return kNames.at(static_cast<int>(dtype));
}

std::string box_type(const Shape& shape) {
  return concat("Box<", shape.empty() ? "1" : join(shape), ">");
}

std::string tensor_type(int slot, const Shape& strides, const std::string& element) {
  return concat("Tensor<", element, ", ", slot, ", ", strides.empty() ? "0" : join(strides), ">");
}

const char* reducer_type(Op op) {
  return op == Op::max || op == Op::max_pool || op == Op::adaptive_max_pool ? "Max"
         : op == Op::min || op == Op::min_pool                              ? "Min"
                                                                            : "Sum";
}

}  // namespace tailfuse::cuda
