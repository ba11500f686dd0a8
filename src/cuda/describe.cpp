#include "cuda/blueprint.h"

#include <array>
#include <iomanip>

#include "base/parallel.h"
#include "cuda/jit/compiler.h"
#include "cuda/jit/embedded.h"
#include "ir/text_form.h"

namespace tailfuse::cuda {
namespace {

// What an H100 SXM sustains in a large copy and in large 16-bit products, and its float32 peak.
constexpr double kBytesPerSecond = 3.0e12;
constexpr double kTensorFlops = 798e12;
constexpr double kPlainFlops = 67e12;

using Logs = std::map<const Module*, std::string>;

std::string kibibytes(Index bytes) { return concat(ceil_div(bytes, 1024), " KiB"); }

std::string describe_operands(const Pipeline& pipe) {
  constexpr std::array kTexts = {
      "fp32", "tf32 (ties to even)", "tf32 (ties away)", "tf32 (truncated)", "bf16", "fp16"};
  return concat(kTexts.at(static_cast<int>(pipe.rounding)), pipe.split ? " as three bf16 products"
                                                            : pipe.scales()
                                                                ? " on fp16 instructions"
                                                                : " in one product");
}

std::string describe_phases(const Tiling& tiling) {
  if (length(tiling.work) == 1) return "";
  const auto count = static_cast<int>(tiling.blocks / tiling.channel_blocks);
  Shape blocks;
  for (int phase = 0; phase < length(tiling.work); ++phase)
    blocks.push_back(tiling.channel_blocks *
                     (tiling.first_block(count, phase + 1) - tiling.first_block(count, phase)));
  return concat("\n  the phases of the stride get ", blocks, " blocks");
}

std::string describe_tiling(const Tiling& tiling) {
  const Pipeline& pipe = tiling.pipe;
  const Layout& layout = tiling.layout;
  const std::string tile =
      pipe.alternate
          ? concat(kTileRows, " channels x ", Shape{layout.depth, layout.rows, layout.columns()})
          : concat(pipe.consumers * kTileRows, " rows x ", pipe.columns, " features",
                   pipe.columns > layout.columns()
                       ? concat(", finished in ", pipe.columns / layout.columns(), " pieces")
                       : "");
  return concat(
      pipe.core == Core::wgmma ? "wgmma, " : "mma.sync, ", describe_operands(pipe), "\n  ",
      tiling.channel_blocks * length(tiling.work) * tiling.tiles, " tiles of ", tile,
      layout.wraps() ? " that run on across rows" : "", ", from products of 64 x ", pipe.columns,
      " x 16\n  ", pipe.chunks, pipe.chunks == 1 ? " chunk of " : " chunks of ",
      tiling.octets * kOctet, " inputs through ", pipe.stages,
      pipe.stages == 1 ? " stage of " : " stages of ", kibibytes(pipe.stage_bytes), "; weights ",
      pipe.resident_bytes > 0 ? "resident in " + kibibytes(pipe.resident_bytes) : "streamed",
      describe_phases(tiling),
      pipe.moves_registers()
          ? concat("\n  registers move to ", pipe.loader_registers(), " for the loader and ",
                   pipe.consumer_registers(), " for the consumers")
          : "");
}

std::string describe_launches(const Module& module, const Logs& logs) {
  std::string text;
  for (const Launch& launch : module.launches) {
    text +=
        concat("  launch ", launch.entry, ": ", launch.blocks, " x ", launch.threads, " threads");
    if (launch.shared_bytes > 0) text += concat(", ", kibibytes(launch.shared_bytes), " shared");
    if (const auto use =
            logs.contains(&module) ? kernel_use(logs.at(&module), launch.entry) : std::nullopt) {
      text += concat(", ", use->registers, " registers",
                     use->stack_bytes > 0 ? concat(", spills ", use->stack_bytes, " bytes") : "",
                     use->serialised ? ", wgmma serialised" : "");
    }
    text += "\n";
  }
  return text;
}

std::string describe_variant(const Variant& variant, const Logs& logs) {
  const plan::Plan& plan = variant.schedule.plan;
  std::string text;
  for (int s = 0; s < length(variant.schedule.stages); ++s) {
    const auto& [tiling, rows] = variant.schedule.kernels[s];
    text += concat(
        "stage ", s + 1, ": ",
        tiling ? describe_tiling(*tiling)
        : rows ? concat("rows of ", element_count(rows->grouping.terms), " in the registers of ",
                        rows->team, rows->team == 1 ? " thread" : " threads")
               : "generic",
        "\n");
    for (const Step& step : variant.schedule.stages[s].steps) {
      if (!computes(step)) continue;
      text += concat("  ", plan.graph.name(step.node), " = ",
                     ir::print_definition(plan.graph, step.node),
                     step.open     ? "  # merged across tiles"
                     : step.stored ? "  # stored"
                                   : "",
                     "\n");
    }
    text += describe_launches(variant.modules[s], logs);
  }
  return text;
}

std::string describe_roofline(const Variant& variant, Index workspace_bytes) {
  const plan::Plan& plan = variant.schedule.plan;
  double flops = 0;
  double arithmetic = 0;
  for (int s = 0; s < length(variant.schedule.stages); ++s) {
    const std::optional<Tiling>& tiling = variant.schedule.kernels[s].tiling;
    const double own = ir::flops(plan.graph, plan.graph[variant.schedule.stages[s].seed]);
    flops += own;
    arithmetic += tiling ? own * (tiling->pipe.split ? 3 : 1) / kTensorFlops : own / kPlainFlops;
  }
  double bytes = 0;
  for (const auto* ids : {&plan.graph.sources(), &plan.graph.outputs()}) {
    for (const Id id : *ids)
      bytes += static_cast<double>(element_count(plan.graph[id].shape) *
                                   about(plan.graph[id].dtype).bytes);
  }
  const double memory = bytes / kBytesPerSecond;
  return concat(std::setprecision(4), flops / 1e9, " GFLOP; inputs and outputs ", bytes / 1e6,
                " MB, workspace ", static_cast<double>(workspace_bytes) / 1e6,
                " MB\nroofline on an H100 SXM: ", std::setprecision(3),
                1e3 * std::max(memory, arithmetic), " ms, bound by ",
                memory > arithmetic ? "memory" : "arithmetic", " (a floor, not a measurement)\n");
}

}  // namespace

std::string describe(const std::vector<rewrite::Result>& rewritten, const Blueprint& blueprint,
                     const Target& target) {
  std::string text = concat("kernels: CUDA for ", target.architecture(), " with ",
                            target.multiprocessors, " multiprocessors, ");
  Logs logs;
  try {
    const std::vector<const Module*> modules = blueprint.modules();
    for (const Module* module : modules) logs[module];
    parallel_for(length(modules), thread_count(0), [&](Index i, int) {
      logs.at(modules[i]) = compile_module(modules[i]->source, target).log;
    });
    text += compiler_name() + "\n";
  } catch (const Error& error) {
    text += concat("not compiled: ", error.what(), "\n");
  }
  if (!has_recorded_pass(target.architecture()))
    text += "no pass is recorded on such a GPU, so each kernel's first use is checked\n";
  if (!blueprint.complaints.empty())
    text += "each call waits for its stream, to report a bad index or a division by 0\n";

  for (int v = 0; v < length(rewritten); ++v) {
    if (v > 0) text += "where a check fails, these run instead:\n";
    text += rewrite::describe(rewritten[v]);
    if (v == 0 && blueprint.guard) text += describe_launches(*blueprint.guard, logs);
    text += describe_variant(blueprint.variants[v], logs);
  }
  return text + describe_roofline(blueprint.variants[0], blueprint.workspace_bytes);
}

}  // namespace tailfuse::cuda
