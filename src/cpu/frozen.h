// What `freeze` keeps from call to call on the CPU.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "cpu/contraction/weight_store.h"
#include "rewrite/freeze.h"

namespace tailfuse::cpu {

// The ops of a program that depend on params alone. By default there are none.
class Prelude {
 public:
  Prelude() = default;
  explicit Prelude(rewrite::Constants constants);

  std::vector<Shape> strides() const;  // Of its results.
  std::string describe() const;

 private:
  friend class FrozenStore;

  // How a result is made, if it has the same bits in any plan. Otherwise the text is empty.
  struct Recipe {
    std::string text{};
    std::vector<int> sources{};  // In the order of the text, by position in the whole graph.
  };

  rewrite::Constants constants_;
  std::string text_;
  std::vector<Recipe> recipes_;
};

// A result of a prelude. Its packed forms end with it.
struct Constant {
  Constant(Index size, std::shared_ptr<WeightStore> store);
  ~Constant();
  Constant(const Constant&) = delete;
  Constant& operator=(const Constant&) = delete;

  Index floats;
  Buffer data;
  std::shared_ptr<WeightStore> packed;
};

struct Frozen {
  std::string prelude{};
  Shape places{};  // The addresses and strides of its sources.
  // The bytes of the vectors that went into the constants. Batch norm's statistics move whenever
  // the model trains, and are few, so each call compares them.
  std::vector<char> vectors{};
  std::vector<std::shared_ptr<Constant>> constants{};
  std::shared_ptr<WeightStore> packed{};
};

// Other shapes may be rewritten otherwise, and so have another prelude. Those share the constants
// that they have in common, and all packed weights.
class FrozenStore {
 public:
  // Runs the prelude on these inputs, unless it has done so.
  std::shared_ptr<const Frozen> get(const Prelude& prelude, const std::vector<TypedInput>& inputs,
                                    const Kernels& kernels, int threads);

 private:
  void compute(const Prelude& prelude, const std::vector<TypedInput>& inputs,
               const Kernels& kernels, int threads, Frozen& made);

  std::mutex mutex_;
  std::list<std::shared_ptr<const Frozen>> kept_;  // Latest first.
  std::map<std::string, std::weak_ptr<Constant>> by_recipe_;
  std::shared_ptr<WeightStore> packed_;
};

}  // namespace tailfuse::cpu
