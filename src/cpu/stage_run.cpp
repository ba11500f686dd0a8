#include "cpu/stage_run.h"

#include <numeric>

#include "base/parallel.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

StageRun::StageRun(const Schedule& plan, const Kernels& kernels, Ladder::Rung& rung,
                   std::vector<std::pair<int, const Meter*>> meters, CallResources& resources)
    : run_task_([this](Index task, int worker) { run_task(task, worker); }),
      rung_(rung),
      resources_(resources),
      phases_(rung.stage),
      intake_(plan.graph, rung.stage.intake, resources.tensors),
      call_{.graph = plan.graph,
            .stage = rung.stage,
            .kernels = kernels,
            .intake = intake_,
            .meters = std::move(meters)},
      tasks_(rung.stage.task_count()),
      interpreters_(resources.threads()) {
  const Stage& stage = rung.stage;
  call_.tensors.resize(stage.steps.size());
  call_.partials.reserve(stage.steps.size());
  for (const Step& step : stage.steps) {
    auto& partials = call_.partials.emplace_back();
    if (step.open) partials.emplace(plan.graph[step.node], step);
  }
  list_ranges();
  if (!stage.contraction) return;
  const Node& node = plan.graph[stage.steps[0].node];
  weights_ = node.operands[1];
  if (node.operands.size() > 2) bias_ = node.operands[2];
  channels_ = node.shape[channel_axis(node)];
  packer_.emplace(kernels, plan.graph, stage, resources.tensors[weights_]);
}

void StageRun::list_ranges() {
  constexpr Index kMostRanges = 4096;
  const Stage& stage = call_.stage;
  const Index steps = length(stage.steps);
  Axes counts = stage.tile_counts;
  for (Index& count : counts) count = count * steps <= kMostRanges ? count * steps : 0;
  ranges_.resize(std::reduce(counts.begin(), counts.end()));
  std::span<Range> rest = ranges_;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    call_.ranges[axis] = rest.first(counts[axis]);
    for (Index tile = 0; tile * steps < counts[axis]; ++tile, rest = rest.subspan(steps))
      needed_ranges(call_.graph, stage, axis, tile, rest.first(steps));
  }
}

void StageRun::prepare() {
  ++call_.number;
  const std::vector<Tensor>& tensors = resources_.tensors;
  intake_.bind(tensors);
  for (int s = 0; s < length(call_.tensors); ++s)
    call_.tensors[s] = tensors[call_.stage.steps[s].node];
  if (!packer_) return;
  packer_->move_to(tensors[weights_].data);
  const int addend = call_.stage.layer().finish.addend;
  ContractionOperands& operands = operands_.emplace(intake_, *packer_, phases_);
  call_.contraction = &operands;
  operands.bias = find_bias();
  if (addend >= 0) operands.addend = call_.tensors[addend];
  operands.packed = find_weights(*packer_);
}

std::span<const float> StageRun::find_bias() {
  const Tensor bias = bias_ >= 0 ? resources_.tensors[bias_] : Tensor{};
  const Index stride = bias_ >= 0 ? bias.strides->front() : 0;
  if (stride == 1 && channels_ % kCell == 0 && bias.data.holds_floats())
    return {bias.data.floats(), bias.data.floats() + channels_};
  padded_bias_.resize(round_up(channels_, kCell));
  if (bias_ < 0) return padded_bias_;
  Nest channels;
  channels.push({channels_, {1, stride}});
  channels.copy(call_.kernels, padded_bias_.data(), bias.data);
  return padded_bias_;
}

const PackedWeights* StageRun::find_weights(const WeightPacker& packer) {
  const Stage& stage = call_.stage;
  const auto pack = [&] { return stage.method().pack(stage, packer, resources_.threads()); };
  if (!stage.method().packs(stage)) return nullptr;
  if (!stage.layer().frozen) return &(for_this_call_ = pack());
  const std::pair<std::uint64_t, Address> from = {resources_.frozen->serial(),
                                                  packer.weights().data};
  if (pinned_ != nullptr && from == frozen_from_) return pinned_;
  frozen_ = from == frozen_from_ ? latest_frozen_.lock() : nullptr;
  if (!frozen_) {
    // Threads that each run a part of a batch would pass a form's counters to and fro, and a small
    // layer is over too soon to bear that.
    constexpr Index kMostPinned = 1 << 14;
    const bool pins = resources_.threads() == 1 &&
                      channels_ * stage.layer().depth * stage.layer().taps <= kMostPinned;
    latest_frozen_ = frozen_ = resources_.frozen->get(packer, resources_.call, pins, pack);
    pinned_ = pins ? &frozen_->weights : nullptr;
  }
  frozen_from_ = from;
  frozen_->call.store(resources_.call, std::memory_order_relaxed);
  return &frozen_->weights;
}

Interpreter& StageRun::interpreter(int worker) {
  std::unique_ptr<Interpreter>& own = interpreters_[worker];
  if (!own) own = std::make_unique<Interpreter>(call_, resources_.trays[worker].data.data());
  return *own;
}

// The leader has just written all this. Between distant cores, waiting for each line in turn would
// take a microsecond.
void StageRun::prefetch(int worker) const {
  const auto fetch = [](const void* begin, std::size_t bytes) {
    const char* const first = static_cast<const char*>(begin);
    for (std::size_t i = 0; i < bytes; i += kCell * sizeof(float)) __builtin_prefetch(first + i);
    __builtin_prefetch(first + bytes - 1);
  };
  fetch(this, sizeof *this);
  __builtin_prefetch(&resources_.arenas[worker], 1);
  fetch(call_.tensors.data(), call_.tensors.size() * sizeof(Tensor));
}

void StageRun::run_task(Index task, int worker) {
  prefetch(worker);
  const Arena::Use use(resources_.arenas[worker]);
  interpreter(worker).run(first_task_ + task);
}

void StageRun::run() {
  open_reductions();
  const auto run_tasks = [&](Range tasks) {
    first_task_ = tasks.begin;
    parallel_for(tasks.size(), resources_.threads(), run_task_);
  };
  if (call_.stage.bands.empty()) run_tasks({0, tasks_});
  for (const Range band : call_.stage.bands) run_tasks(band);
  merge_reductions();
}

void StageRun::open_reductions() {
  for (auto& partials : call_.partials) {
    if (partials) partials->take_room(resources_.arenas[0]);
  }
}

void StageRun::merge_reductions() {
  for (int s = 0; s < length(call_.partials); ++s) {
    const auto& partials = call_.partials[s];
    if (!partials) continue;
    const int last = call_.stage.steps[s].operands.back();
    const auto& centre = call_.partials[last];
    partials->merge(call_.tensors[s], {centre ? &*centre : nullptr, call_.tensors[last]},
                    resources_.threads());
  }
}

void StageRun::finish() {
  operands_.reset();
  for_this_call_ = {};
  frozen_.reset();
  for (Arena& arena : resources_.arenas) arena.end_stage();
}

budget::Sizes StageRun::reading(int meter) const {
  budget::Sizes sizes;
  for (const auto& interpreter : interpreters_) {
    if (interpreter && !interpreter->sizes().empty()) merge(sizes, interpreter->sizes()[meter]);
  }
  return sizes;
}

}  // namespace tailfuse::cpu
