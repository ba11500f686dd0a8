// A stage with one of its methods, and all that one call can leave ready for the next.
#pragma once

#include "cpu/accuracy/ladder.h"
#include "cpu/contraction/weight_store.h"
#include "cpu/tile/interpreter.h"

namespace tailfuse::cpu {

// What the stages of one call share.
struct CallResources {
  struct alignas(64) Trays {
    std::array<float*, kMostTrays> data;
  };

  std::vector<Tensor> tensors;  // For each node.
  std::vector<Arena> arenas;    // For each thread,
  std::vector<Trays> trays;     // as are those of the relay that is running.
  WeightStore* frozen = nullptr;
  std::uint64_t call = 0;  // As that store counts.

  int threads() const { return length(arenas); }
};

class StageRun {
 public:
  // `meters` come with the steps that they read.
  StageRun(const Schedule& plan, const Kernels& kernels, Ladder::Rung& rung,
           std::vector<std::pair<int, const Meter*>> meters, CallResources& resources);
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  const Ladder::Rung& rung() const { return rung_; }
  const ContractionOperands& contraction() const { return operands_.value(); }

  // Each call takes these in turn, and may leave out the second.
  void prepare();  // It finds the operands, and packs the weights.
  void run();
  void finish();

  // The parts of `run`, for a relay. The second needs the worker's arena to be in use.
  void open_reductions();
  void run_rows(int worker, Index sample, Range rows) {
    interpreter(worker).run_rows(sample, rows);
  }
  void merge_reductions();

  budget::Sizes reading(int meter) const;

 private:
  void list_ranges();
  Interpreter& interpreter(int worker);
  void prefetch(int worker) const;
  void run_task(Index task, int worker);
  std::span<const float> find_bias();
  const PackedWeights* find_weights(const WeightPacker& packer);

  const std::function<void(Index, int)> run_task_;
  Ladder::Rung& rung_;
  CallResources& resources_;
  PhaseTable phases_;
  IntakeOperands intake_;
  StageCall call_;
  std::vector<Range> ranges_;  // Those of `call_`.
  Index tasks_;
  Index first_task_ = 0;                                    // Of the band that is running.
  std::vector<std::unique_ptr<Interpreter>> interpreters_;  // For each thread.

  Id weights_ = -1;
  Id bias_ = -1;
  Index channels_ = 0;
  std::vector<float> padded_bias_;
  std::optional<WeightPacker> packer_;
  std::optional<ContractionOperands> operands_;
  PackedWeights for_this_call_;
  std::shared_ptr<WeightStore::Form> frozen_;  // Between calls, the store may drop it.
  std::weak_ptr<WeightStore::Form> latest_frozen_;
  const PackedWeights* pinned_ = nullptr;
  std::pair<std::uint64_t, Address> frozen_from_{};  // Which store, and which weights.
};

}  // namespace tailfuse::cpu
