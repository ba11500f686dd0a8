// What `freeze` keeps from call to call on the CPU.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "cpu/contraction/weights.h"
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

  rewrite::Constants constants_;
  std::string text_;  // Programs for other input shapes mostly have the same.
};

struct Frozen {
  std::vector<Buffer> constants;
  WeightStore packed;
  // The vectors that went into the constants. Batch norm's statistics move whenever the model
  // trains, and are few, so each call compares them.
  std::vector<float> vectors;
};

class FrozenStore {
 public:
  // Runs the prelude on these inputs, unless it has done so.
  std::shared_ptr<Frozen> get(const Prelude& prelude, const std::vector<Input>& inputs,
                              const Kernels& kernels, int threads);

 private:
  std::mutex mutex_;
  // By the prelude's text, and then by the addresses and strides of its sources.
  std::map<std::string, std::map<Shape, std::shared_ptr<Frozen>>> kept_;
};

}  // namespace tailfuse::cpu
