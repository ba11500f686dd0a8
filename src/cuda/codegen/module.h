// The source of one stage's kernels, and how to launch them. The source only names shapes and ops:
// all logic is in the headers of kernels/.
#pragma once

#include <string>

#include "cuda/policy.h"
#include "plan/plan.h"

namespace tailfuse::cuda {

struct Launch {
  std::string entry;
  Index blocks = 1;
  int threads = kPlainBlock;
  int shared_bytes = 0;
  bool wants_all_registers = false;
  int least_registers = 0;     // With fewer, the consumers would wait for theirs for ever.
  bool packs_weights = false;  // Under `freeze` it runs once.
};

// What one of the kernels' pointers is: a buffer of the plan, or scratch memory.
struct Binding {
  int buffer = -1;
  Index offset = 0;  // In bytes.
  Index scratch_bytes = 0;
};

// The message for a value that a kernel rejects, on either side of that value.
struct Complaint {
  std::string before;
  std::string after;
};

struct Module {
  std::string source{};
  std::vector<Binding> slots = std::vector<Binding>(kScratchSlots);
  std::vector<Launch> launches{};
  // Equal for two modules that pack the same weights into the same bytes.
  std::string packing{};
  // One for each Rejection that it may write. Those lie in this slot.
  std::vector<Complaint> complaints{};
  int rejections_slot = -1;
};

class ModuleWriter {
 public:
  // `headers` are names in kernels/.
  ModuleWriter(const plan::Plan& plan, const Policy& policy,
               const std::vector<std::string>& headers);

  const plan::Plan& plan() const { return plan_; }
  const Policy& policy() const { return policy_; }
  int slot_of(Id id);
  // `view` is of the node, and gets its slot, alignment and format.
  View bound(View view, Id id);
  Convolution convolution(const Node& node);
  int add_scratch(Index bytes);
  void reserve(Scratch slot, Index bytes) { module_.slots[slot].scratch_bytes = bytes; }

  // Returns the last arguments of a kernel's check of a value that node `id` takes.
  std::string add_check(Id id, const std::string& before, const std::string& after);

  // The type through which generic kernels reach the node.
  std::string tensor(Id id);
  std::string tensor(Id id, const Shape& strides);
  // A map of floats, applied to these expressions.
  std::string map(Id id, const std::vector<std::string>& operands) const;

  void declare(const std::string& text) { module_.source += text + "\n"; }
  void add_kernel(Launch launch, const std::string& body);
  Module finish(std::string packing = {}) &&;

 private:
  const plan::Plan& plan_;
  const Policy& policy_;
  std::vector<bool> decides_;
  Module module_;
};

// Of kPlainBlock threads, for a kernel that loops over whatever they do not cover.
Index blocks_for(Index threads);

// Values as C++ expressions.
std::string literal(float value);
std::string literal(Rounding rounding);
std::string literal(Format format);
std::string literal(const Axes& axes);
std::string literal(const View& view);
std::string literal(const Slide& slide);
std::string literal(const Convolution& conv);
std::string literal(const Layout& layout);
std::string literal(const Patch& patch);
std::string literal(const Pipeline& pipe);
std::string whole_literal(Index value);
// Not for the types of 16 bits, which no kernel computes in.
const char* element_type(Dtype dtype);
// These two give a scalar one axis.
std::string box_type(const Shape& shape);
std::string tensor_type(int slot, const Shape& strides, const std::string& element = "float");
// Sum, Max or Min, for a pool or a reduction.
const char* reducer_type(Op op);

}  // namespace tailfuse::cuda
