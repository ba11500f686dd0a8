// Frozen weights, packed on first use.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "cpu/contraction/weights.h"

namespace tailfuse::cpu {

// It keeps the two forms of each layer that were used last, any more that one call uses, and
// those that are pinned.
class WeightStore {
 public:
  struct Form {
    Shape key;
    PackedWeights weights{};
    std::mutex mutex{};                   // Held while it is packed.
    std::atomic<std::uint64_t> call = 0;  // The latest that has used it.
    bool is_pinned = false;               // Then it stays as long as the store's serial does.
  };

  // No other store has the same, unlike with an address. It changes whenever this one forgets.
  std::uint64_t serial() const { return serial_; }
  std::uint64_t next_call() { return ++calls_; }

  std::shared_ptr<Form> get(const WeightPacker& packer, std::uint64_t call, bool pins,
                            const std::function<PackedWeights()>& pack);
  // Those of a contraction's weights, which must be frozen too.
  std::shared_ptr<const budget::WeightSquares> squares(const ir::Graph& graph,
                                                       const Node& contraction, Tensor weights);
  // Drops what it has of the weights in this memory.
  void forget(std::span<const float> memory);

 private:
  static inline std::atomic<std::uint64_t> latest_serial = 0;
  std::atomic<std::uint64_t> serial_ = ++latest_serial;
  std::atomic<std::uint64_t> calls_ = 0;
  std::mutex mutex_;
  // The keys start with the weights' address.
  struct ByAddress {
    std::size_t operator()(const Shape& key) const noexcept { return key[0]; }
  };
  std::unordered_map<Shape, std::vector<std::shared_ptr<Form>>, ByAddress> layers_;
  std::map<Shape, std::shared_ptr<const budget::WeightSquares>> squares_;
};

}  // namespace tailfuse::cpu
