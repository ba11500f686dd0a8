#include "cpu/executable.h"

#include <thread>
#include <utility>

#include "base/parallel.h"
#include "cpu/accuracy/ledger.h"
#include "cpu/relay_run.h"
#include "cpu/routine/routine.h"
#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kHugeFloats = Index{8} << 20;
// A method that errs no more than the direct method spends nothing, unless its pattern matters. But
// only up to this many times its allowance, as the direct method does better where one term is
// huge.
constexpr double kCreditOfGentleMethods = 8;

// Whether the stage's inputs push its result out of the caches, as a huge one's single input does.
bool crowds_caches(const ir::Graph& graph, const Stage& stage) {
  const Step& last = stage.steps.back();
  Index floats = element_count(graph[last.node].shape);
  if (last.open || !last.stored || stage.is_routine() || 2 * floats < kHugeOutput) return false;
  for (const Step& step : stage.steps)
    floats += step.action == Action::load ? element_count(graph[step.node].shape) : 0;
  return floats >= 2 * kHugeOutput;
}

}  // namespace

// It serves one call at a time.
class Executable::Call {
 public:
  Call(const Executable& owner, int threads, bool is_kept)
      : is_kept_(is_kept),
        owner_(owner),
        plan_(owner.plan_),
        graph_(plan_.graph),
        accounts_(owner.accounts_),
        runs_(plan_.stages.size()),
        routines_(plan_.stages.size()) {
    resources_.arenas.resize(threads);
    resources_.trays.resize(threads);
    resources_.tensors.resize(graph_.size());
    const int given = length(graph_.sources()) + length(graph_.outputs());
    for (Id id = 0; id < graph_.size(); ++id) {
      const plan::Placement& place = plan_.placements[id];
      if (place.buffer < 0) continue;
      resources_.tensors[id] = {
          {nullptr, graph_[id].dtype},
          &place.strides,
          element_count(graph_[id].shape) >= (place.buffer < given ? kHugeOutput : kHugeFloats),
          place.channel_offsets.empty() ? nullptr : &place.channel_offsets,
          place.spare_channels > 0};
      const Index bytes = place.offset * about(graph_[id].dtype).bytes;
      if (place.buffer < given) {
        places_.push_back({id, place.buffer, bytes});
      } else {
        const Index floats = plan_.workspaces[place.buffer - given].offset;
        places_.push_back({id, -1, floats * Index{sizeof(float)} + bytes});
      }
    }
    for (const Stage& stage : plan_.stages) {
      if (!crowds_caches(graph_, stage)) continue;
      const Id result = stage.steps.back().node;
      if (plan_.placements[result].buffer < given) resources_.tensors[result].is_huge = true;
    }
    for (const Relay& relay : plan_.relays) {
      relays_.emplace_back(plan_, relay, resources_);
      for (int t = 0; t < length(relay.trays); ++t) {
        for (const Id id : relay.trays[t].values) {
          Tensor& tensor = resources_.tensors[id];
          tensor.is_huge = false;
          tensor.tray = t;
          tensor.in_tray = plan_.placements[id].offset;
        }
      }
    }
    std::erase_if(places_, [&](const Place& place) { return tensor(place.node).tray >= 0; });
  }

  int threads() const { return resources_.threads(); }
  bool is_kept() const { return is_kept_; }
  std::thread::id user() const { return user_; }

  Report run(std::span<void* const> buffers, WeightStore* frozen, Stopwatch::Lane timing,
             Caution guess) {
    const Buffer memory = plan_.workspaces.empty() ? Buffer() : borrow(plan_.workspace_floats);
    for (const auto [id, buffer, bytes] : places_) {
      void* const start = buffer < 0 ? memory.get() : buffers[buffer];
      resources_.tensors[id].data.at = advanced(start, bytes, Dtype::uint8);
    }
    resources_.frozen = frozen;
    if (frozen != nullptr) resources_.call = frozen->next_call();
    report_ = {};
    user_ = std::this_thread::get_id();
    Ledger ledger(graph_, accounts_, guess);
    Ledger::Verdict verdict = Ledger::Verdict::try_again;
    while (verdict == Ledger::Verdict::try_again) {
      ++report_.attempts;
      for (int s = 0; s < length(plan_.stages); ++s) {
        if (const Relay* const relay = plan_.relay_of(s)) {
          run_relay(*relay, ledger, timing);
          s = relay->last;
          continue;
        }
        const double start = timing.now();
        take_readings(s, ledger.readings());
        const Stage& stage = run_stage(s, ledger);
        timing.note(plan_, s, stage, start, timing.now() - start);
        if (!is_kept_)
          runs_[s] = {};  // The next stage gets its memory, which is still in the cache.
      }
      take_readings(length(plan_.stages), ledger.readings());
      verdict = ledger.settle([&] { return least_output(); });
    }
    for (Arena& arena : resources_.arenas) arena.end_call();
    report_.folds_hold = verdict == Ledger::Verdict::holds;
    report_.best_guess = ledger.best_guess();
    return report_;
  }

 private:
  struct Place {
    Id node;
    int buffer;  // Or -1 for the workspaces.
    Index bytes;
  };

  Tensor tensor(Id id) const { return resources_.tensors[id]; }

  // It is 0 where the outputs are not finite, or are too many for all of them to be large.
  double least_output() const {
    constexpr Index kMostRead = 1 << 20;
    float least = INFINITY;
    for (const Id id : accounts_.paths.outputs) {
      const Tensor output = tensor(id);
      if (element_count(graph_[id].shape) > kMostRead || output.channel_offsets != nullptr)
        return 0;
      const Meter meter(owner_.kernels_, graph_[id].shape, -1);
      least = std::min(least, meter.read_all(output, threads()).least(0));
    }
    return std::isfinite(least) ? least : 0;
  }

  void take_readings(int s, budget::Readings& readings) const {
    if (accounts_.empty()) return;
    const Accounts::Round& round = accounts_.rounds[s];
    WeightStore* const frozen = resources_.frozen;
    for (const int gauge : round.in_memory) {
      readings.sizes[gauge] =
          accounts_.meters[gauge].read_all(tensor(accounts_.paths.gauges[gauge].node), threads());
    }
    const auto layout = [&] { return TileLayout(owner_.kernels_, plan_.stages[s]); };
    const auto intake_up_to = [&](int last) {
      Intake intake = plan_.stages[s].intake;
      intake.nodes.resize(last + 1);
      return IntakeOperands(graph_, intake, resources_.tensors);
    };
    for (const auto& [id, meter, last] : round.gates)
      readings.open[id] = last ? meter.read(layout(), intake_up_to(*last)) : meter.read(tensor(id));
    for (const auto [gauge, last] : round.in_intake)
      readings.sizes[gauge] =
          accounts_.meters[gauge].read_all(layout(), intake_up_to(last), threads());
    // The weights of many layers are a job worth sharing.
    const bool shares = frozen == nullptr && accounts_.weight_share < 1;
    parallel_for(length(round.weights), shares ? threads() : 1, [&](Index i, int) {
      const Node& node = graph_[round.weights[i]];
      const Tensor weights = tensor(node.operands[1]);
      readings.weights[round.weights[i]] =
          plan_.freezes(node) ? frozen->squares(graph_, node, weights)
                              : std::make_shared<budget::WeightSquares>(
                                    weight_squares(graph_, node, weights, accounts_.weight_share));
    });
  }

  // It keeps the planned method's, and that of the latest other one.
  StageRun& prepare(int s, Ladder::Rung& rung) {
    std::unique_ptr<StageRun>& run = runs_[s][&rung == &owner_.ladders_[s].top() ? 0 : 1];
    if (!run || &run->rung() != &rung) {
      std::vector<std::pair<int, const Meter*>> meters;
      for (const auto [gauge, step] : accounts_.rounds[s].in_tiles)
        meters.emplace_back(step, &accounts_.meters[gauge]);
      run = std::make_unique<StageRun>(plan_, owner_.kernels_, rung, std::move(meters), resources_);
    }
    run->prepare();
    return *run;
  }

  // Returns the stage as it has run, which may be with a method that errs less.
  const Stage& run_stage(int s, Ledger& ledger) {
    if (const Stage& stage = plan_.stages[s]; stage.is_routine()) {
      if (!routines_[s])
        routines_[s] = make_routine(
            {graph_, graph_[stage.steps.back().node], stage.steps.back().node, owner_.kernels_,
             resources_, plan_.unit_for(graph_[stage.steps.back().node]), plan_, stage});
      routines_[s]->run();
      for (Arena& arena : resources_.arenas) arena.end_stage();
      return stage;
    }
    StageRun* run = &prepare(s, owner_.ladders_[s].top());
    if (!plan_.stages[s].is_fast()) {
      run->run();
    } else if (plan_.is_training_step) {
      run = run_in_training(s, run);
    } else {
      run = run_within_budget(s, run, ledger);
    }
    finish(s, *run, ledger);
    return run->rung().stage;
  }

  void run_relay(const Relay& relay, Ledger& ledger, Stopwatch::Lane timing) {
    double start = timing.now();
    relayed_.clear();
    for (int s = relay.first; s <= relay.last; ++s) {
      take_readings(s, ledger.readings());
      relayed_.push_back(&prepare(s, owner_.ladders_[s].top()));
    }
    RelayRun& run = relays_[&relay - plan_.relays.data()];
    run.run(relayed_, timing.watch != nullptr);
    for (int s = relay.first; s <= relay.last; ++s) finish(s, *relayed_[s - relay.first], ledger);
    const double seconds = timing.now() - start;
    for (int s = relay.first; timing.watch != nullptr && s <= relay.last; ++s) {
      const double own = seconds * run.share(s - relay.first);
      timing.note(plan_, s, plan_.stages[s], std::exchange(start, start + own), own);
    }
  }

  void finish(int s, StageRun& run, Ledger& ledger) {
    if (plan_.stages[s].contraction) report_.screened_out += run.contraction().screened_out;
    const std::vector<Accounts::Inside>& gauges = accounts_.rounds[s].in_tiles;
    for (int i = 0; i < length(gauges); ++i)
      ledger.readings().sizes[gauges[i].gauge] = run.reading(i);
    run.finish();
  }

  // The direct method rounds equal windows alike, which a norm or its gradient then cancels.
  StageRun* run_in_training(int s, StageRun* run) {
    const Stage& planned = plan_.stages[s];
    if (sample_input(graph_, TileLayout(owner_.kernels_, planned), planned, run->contraction())
            .repeats) {
      run->finish();
      run = &prepare(s, owner_.ladders_[s].fastest_within(0));
      ++report_.steps_down;
    }
    SizeLimit& limit = run->contraction().limit;
    plan_.policy.training.is_backward ? limit.lift() : limit.set(INFINITY);
    run->run();
    return run;
  }

  // Returns what it has run in the end.
  StageRun* run_within_budget(int s, StageRun* run, Ledger& ledger) {
    const Stage& planned = plan_.stages[s];
    const Id id = planned.steps[0].node;
    const budget::Exposure exposure = accounts_.paths.exposures[id];
    std::vector<double> gains;
    if (const PackedWeights* packed = run->contraction().packed) gains = packed->gains;
    const double allowed = ledger.allowance(id, gains);
    InputSample sample =
        sample_input(graph_, TileLayout(owner_.kernels_, planned), planned, run->contraction());
    if (!std::ranges::all_of(gains, [](double x) { return std::isfinite(x); }))
      sample.largest = INFINITY;
    const double size = sample.size_that_counts(exposure, planned, sample.largest);
    const double gentle_if_lively = accounts_.paths.patterned[id] ? 0 : gentle_error(planned);
    const double gentle = sample.repeats ? 0 : gentle_if_lively;
    const auto most_for = [&](const Ladder::Rung& rung) {
      return (rung.stage.method().error <= gentle ? kCreditOfGentleMethods : 1) * allowed /
             rung.error_that_counts(exposure);
    };
    Ladder& ladder = owner_.ladders_[s];
    Ladder::Rung* rung = &ladder.top();
    if (!std::isfinite(size) || size > most_for(*rung)) {
      const double most = allowed / size;
      rung = &ladder.fastest_within(
          std::isfinite(size) ? std::max(most, std::min(gentle, kCreditOfGentleMethods * most))
                              : 0);
    }
    // Whether positions repeat depends on the methods before, so that has no say in this.
    const double error = rung->stage.method().error;
    const double foreseen =
        error > gentle_if_lively
            ? rung->error_that_counts(exposure) *
                  sample.size_that_counts(exposure, planned, sample.largest_seen())
            : 0;
    if (ledger.caution() == kMostCaution || (ledger.caution() > 0 && error > gentle))
      rung = &ladder.fastest_within(error * share_of_error(ledger.caution()));
    if (rung != &run->rung()) {
      run->finish();
      run = &prepare(s, *rung);
      ++report_.steps_down;
    }

    const Stage& stage = rung->stage;
    SizeLimit& limit = run->contraction().limit;
    limit.set(stage.is_fast() ? headroom(exposure, stage) * most_for(*rung) : INFINITY);
    run->run();
    ledger.spend({id, std::move(gains), foreseen,
                  stage.method().error <= gentle
                      ? 0
                      : rung->error_that_counts(exposure) *
                            sample.size_that_counts(exposure, stage, limit.largest())});
    return run;
  }

  bool is_kept_;  // For later calls.
  const Executable& owner_;
  const Schedule& plan_;
  const ir::Graph& graph_;
  const Accounts& accounts_;
  std::vector<Place> places_;
  CallResources resources_;
  std::vector<std::array<std::unique_ptr<StageRun>, 2>> runs_;  // For each stage.
  std::vector<std::unique_ptr<Routine>> routines_;              // Likewise.
  std::vector<RelayRun> relays_;
  std::vector<StageRun*> relayed_;  // Those of the relay that is running.
  Report report_;
  std::thread::id user_;
};

Executable::Executable(Schedule plan, const Kernels& kernels)
    : plan_(std::move(plan)), kernels_(kernels), accounts_(plan_, kernels) {
  for (const Stage& stage : plan_.stages) ladders_.emplace_back(plan_, stage);
  const auto is_shared = [&](const Stage& stage) {
    if (!stage.is_routine()) return stage.task_count() > 1;
    const Op op = plan_.graph[stage.steps.back().node].op;
    return op == Op::attend || op == Op::weight_gradient ||
           element_count(stage.domain) > kElementsPerTask;
  };
  keeps_threads_ = std::ranges::count_if(plan_.stages, is_shared) > 1;
}

Executable::~Executable() = default;

Report Executable::run(std::span<void* const> buffers, int threads, WeightStore* frozen,
                       Stopwatch::Lane timing, Caution guess) const {
  std::list<Call> own;  // After an exception, it is dropped.
  // Most new shapes never come again.
  const bool is_kept = !plan_.policy.hurries || has_run_.exchange(true);
  {
    const std::scoped_lock lock(mutex_);
    // Its caches hold the one that this thread has used.
    auto found = std::ranges::find(idle_, std::this_thread::get_id(), &Call::user);
    if (found == idle_.end()) found = idle_.begin();
    if (found != idle_.end()) own.splice(own.end(), idle_, found);
  }
  if (own.empty() || own.front().threads() != threads) own.emplace_front(*this, threads, is_kept);
  Report report;
  const auto run_call = [&] { report = own.front().run(buffers, frozen, timing, guess); };
  keep_threads_for(keeps_threads_ ? threads : 1, std::cref(run_call));
  const std::scoped_lock lock(mutex_);
  if (own.front().is_kept()) idle_.splice(idle_.begin(), own, own.begin());
  return report;
}

void Executable::rest() const {
  const std::scoped_lock lock(mutex_);
  idle_.clear();
}

}  // namespace tailfuse::cpu
