#include "cpu/executable.h"

#include <utility>

#include "base/parallel.h"
#include "cpu/accuracy/ledger.h"
#include "cpu/schedule/passes.h"
#include "cpu/tile/interpreter.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kHugeFloats = Index{8} << 20;
// A method that errs no more than the direct method spends nothing, unless its pattern matters. But
// only up to this many times its allowance, as the direct method does better where one term is
// huge.
constexpr double kCreditOfGentleMethods = 8;

std::vector<float> padded_bias(Tensor bias, Index channels) {
  std::vector<float> padded(round_up(channels, kCell));
  for (Index c = 0; bias.data != nullptr && c < channels; ++c)
    padded[c] = bias.data[c * bias.strides->front()];
  return padded;
}

void merge_partials(const StageCall& call, int threads) {
  for (int s = 0; s < length(call.partials); ++s) {
    const auto& partials = call.partials[s];
    if (!partials) continue;
    const int last = call.stage.steps[s].operands.back();
    const auto& centre = call.partials[last];
    partials->merge(call.tensors[s], {centre ? &*centre : nullptr, call.tensors[last]}, threads);
  }
}

// Returns what the call's meters have read.
std::vector<budget::Sizes> run_tiles(const StageCall& call, int threads) {
  std::vector<std::unique_ptr<Interpreter>> interpreters(threads);
  const auto run = [&](Range tasks) {
    parallel_for(tasks.size(), threads, [&](Index task, int worker) {
      if (!interpreters[worker]) interpreters[worker] = std::make_unique<Interpreter>(call);
      interpreters[worker]->run(tasks.begin + task);
    });
  };
  if (call.stage.bands.empty()) run({0, call.stage.task_count()});
  for (const Range band : call.stage.bands) run(band);
  merge_partials(call, threads);
  std::vector<budget::Sizes> sizes(call.meters.size());
  for (const auto& interpreter : interpreters) {
    for (int i = 0; interpreter && i < length(sizes); ++i) merge(sizes[i], interpreter->sizes()[i]);
  }
  return sizes;
}

}  // namespace

class Executable::Call {
 public:
  Call(const Executable& owner, std::vector<float*> buffers, int threads, WeightStore* frozen)
      : owner_(owner),
        plan_(owner.plan_),
        graph_(plan_.graph),
        accounts_(owner.accounts_),
        memory_(plan_.workspaces.empty() ? Buffer() : allocate(plan_.workspace_floats)),
        buffers_(std::move(buffers)),
        threads_(threads),
        frozen_(frozen),
        ledger_(graph_, accounts_) {
    for (const plan::Workspace& workspace : plan_.workspaces)
      buffers_.push_back(memory_.get() + workspace.offset);
  }

  Report run(Stopwatch::Lane timing) && {
    Ledger::Verdict verdict = Ledger::Verdict::try_again;
    while (verdict == Ledger::Verdict::try_again) {
      ++report_.attempts;
      for (int s = 0; s < length(plan_.stages) && !ledger_.is_lost(); ++s) {
        const double start = timing.now();
        take_readings(s);
        timing.note(plan_, s, run_stage(s), start);
      }
      if (ledger_.is_lost()) {
        ledger_.start_over();
        continue;
      }
      take_readings(length(plan_.stages));
      verdict = ledger_.settle([&] { return least_output(); });
    }
    report_.folds_hold = verdict == Ledger::Verdict::holds;
    return report_;
  }

 private:
  // A contraction with one of its methods, and the weights packed for that.
  struct Layer {
    Layer(const Call& call, Ladder::Rung& chosen, const IntakeOperands& input)
        : rung(chosen),
          node(call.graph_[rung.stage.steps[0].node]),
          operands{.input = input,
                   .packer = WeightPacker(call.owner_.kernels_, call.graph_, rung.stage,
                                          call.tensor(node.operands[1])),
                   .bias = padded_bias(
                       node.operands.size() > 2 ? call.tensor(node.operands[2]) : Tensor{},
                       node.shape[channel_axis(node)]),
                   .addend = {},
                   .phases = rung.phases} {
      const int addend = rung.stage.layer().finish.addend;
      if (addend >= 0) operands.addend = call.tensor(rung.stage.steps[addend].node);
      const Method& method = rung.stage.method();
      if (!method.packs(rung.stage)) return;
      const auto pack = [&] { return method.pack(rung.stage, operands.packer, call.threads_); };
      operands.packed = rung.stage.layer().frozen
                            ? &call.frozen_->get(operands.packer.identity(), pack)
                            : &(for_this_call = pack());
    }

    Ladder::Rung& rung;
    const Node& node;
    ContractionOperands operands;
    PackedWeights for_this_call;
  };

  Tensor tensor(Id id) const {
    const plan::Placement& placement = plan_.placements[id];
    if (placement.buffer < 0) return Tensor{};
    return Tensor{buffers_[placement.buffer] + placement.offset, &placement.strides,
                  element_count(graph_[id].shape) >= kHugeFloats,
                  placement.channel_offsets.empty() ? nullptr : &placement.channel_offsets,
                  placement.spare_channels > 0};
  }

  IntakeOperands operands_of(const Intake& intake) const {
    return {graph_, intake, [&](Id id) { return tensor(id); }};
  }

  // It is 0 where the outputs are not finite, or are too many for all of them to be large.
  double least_output() const {
    constexpr Index kMostRead = 1 << 20;
    float least = INFINITY;
    for (const Id id : accounts_.paths.outputs) {
      const Tensor output = tensor(id);
      if (element_count(graph_[id].shape) > kMostRead || output.channel_offsets != nullptr)
        return 0;
      const Meter meter(owner_.kernels_, graph_[id].shape, -1);
      least = std::min(least, meter.read_all(output, threads_).least(0));
    }
    return std::isfinite(least) ? least : 0;
  }

  void take_readings(int s) {
    const Accounts::Round& round = accounts_.rounds[s];
    budget::Readings& readings = ledger_.readings();
    for (const int gauge : round.in_memory) {
      readings.sizes[gauge] =
          accounts_.meters[gauge].read_all(tensor(accounts_.paths.gauges[gauge].node), threads_);
    }
    for (const auto& [id, meter] : round.gates) readings.open[id] = meter.read(tensor(id).data);
    for (const auto [gauge, last] : round.in_intake) {
      Intake intake = plan_.stages[s].intake;
      intake.nodes.resize(last + 1);
      readings.sizes[gauge] = accounts_.meters[gauge].read_all(
          TileLayout(owner_.kernels_, plan_.stages[s]), operands_of(intake), threads_);
    }
    // The weights of many layers are a job worth sharing.
    const bool shares = frozen_ == nullptr && accounts_.weight_share < 1;
    parallel_for(length(round.weights), shares ? threads_ : 1, [&](Index i, int) {
      const Node& node = graph_[round.weights[i]];
      const Tensor weights = tensor(node.operands[1]);
      readings.weights[round.weights[i]] =
          plan_.freezes(node) ? frozen_->squares(graph_, node, weights)
                              : std::make_shared<budget::WeightSquares>(
                                    weight_squares(graph_, node, weights, accounts_.weight_share));
    });
  }

  // Returns the stage as it has run, which may be with a method that errs less.
  const Stage& run_stage(int s) {
    const Stage& planned = plan_.stages[s];
    const IntakeOperands input = operands_of(planned.intake);
    std::unique_ptr<Layer> layer;
    if (planned.contraction)
      layer = std::make_unique<Layer>(*this, owner_.ladders_[s].top(), input);
    if (planned.is_fast()) return run_within_budget(s, std::move(layer));
    run_steps(s, planned, input, layer ? &layer->operands : nullptr);
    return planned;
  }

  const Stage& run_within_budget(int s, std::unique_ptr<Layer> layer) {
    const Stage& planned = plan_.stages[s];
    const IntakeOperands& input = layer->operands.input;
    const Id id = planned.steps[0].node;
    const budget::Exposure exposure = accounts_.paths.exposures[id];
    std::vector<double> gains;
    if (layer->operands.packed != nullptr) gains = layer->operands.packed->gains;
    const double allowed = ledger_.allowance(id, gains);
    InputSample sample =
        sample_input(graph_, TileLayout(owner_.kernels_, planned), planned, layer->operands);
    if (!std::ranges::all_of(gains, [](double x) { return std::isfinite(x); }))
      sample.largest = INFINITY;
    const double size = sample.size_that_counts(exposure, planned, sample.largest);
    const double gentle =
        accounts_.paths.patterned[id] || sample.repeats ? 0 : gentle_error(planned);
    const auto most_for = [&](const Ladder::Rung& rung) {
      return (rung.stage.method().error <= gentle ? kCreditOfGentleMethods : 1) * allowed /
             rung.error_that_counts(exposure);
    };
    if (!std::isfinite(size) || size > most_for(layer->rung)) {
      const double most = allowed / size;
      Ladder::Rung& lower = owner_.ladders_[s].fastest_within(
          std::isfinite(size) ? std::max(most, std::min(gentle, kCreditOfGentleMethods * most))
                              : 0);
      layer.reset();
      layer = std::make_unique<Layer>(*this, lower, input);
      ++report_.steps_down;
      if (lower.stage.method().error <= gentle) ledger_.expect_little();
    }

    const Stage& stage = layer->rung.stage;
    SizeLimit& limit = layer->operands.limit;
    limit.set(stage.is_fast() ? headroom(exposure, stage) * most_for(layer->rung) : INFINITY);
    run_steps(s, stage, input, &layer->operands);
    report_.screened_out += layer->operands.screened_out;
    if (layer->rung.stage.method().error <= gentle) return stage;
    ledger_.spend(id, std::move(gains),
                  layer->rung.error_that_counts(exposure) *
                      sample.size_that_counts(exposure, stage, limit.largest()));
    return stage;
  }

  void run_steps(int s, const Stage& stage, const IntakeOperands& input,
                 const ContractionOperands* contraction) {
    StageCall call{.graph = graph_,
                   .stage = stage,
                   .layout = TileLayout(owner_.kernels_, stage),
                   .intake = input,
                   .contraction = contraction};
    call.tensors.reserve(stage.steps.size());
    call.partials.reserve(stage.steps.size());
    for (const Step& step : stage.steps) {
      call.tensors.push_back(tensor(step.node));
      auto& partials = call.partials.emplace_back();
      if (step.open) partials.emplace(graph_[step.node], step);
    }
    const std::vector<Accounts::Inside>& gauges = accounts_.rounds[s].in_tiles;
    for (const auto [gauge, step] : gauges)
      call.meters.emplace_back(step, &accounts_.meters[gauge]);
    std::vector<budget::Sizes> sizes = run_tiles(call, threads_);
    for (int i = 0; i < length(gauges); ++i)
      ledger_.readings().sizes[gauges[i].gauge] = std::move(sizes[i]);
  }

  const Executable& owner_;
  const Schedule& plan_;
  const ir::Graph& graph_;
  const Accounts& accounts_;
  Buffer memory_;
  std::vector<float*> buffers_;
  int threads_;
  WeightStore* frozen_;
  Ledger ledger_;
  Report report_;
};

Executable::Executable(Schedule plan, const Kernels& kernels)
    : plan_(std::move(plan)), kernels_(kernels), accounts_(plan_, kernels) {
  for (const Stage& stage : plan_.stages) ladders_.emplace_back(plan_, stage);
}

Report Executable::run(std::vector<float*> buffers, int threads, WeightStore* frozen,
                       Stopwatch::Lane timing) const {
  return Call(*this, std::move(buffers), threads, frozen).run(timing);
}

}  // namespace tailfuse::cpu
