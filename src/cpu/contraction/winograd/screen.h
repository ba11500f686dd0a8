// Decides which patches Winograd's algorithm may compute. Its rounding error is the same all over a
// patch, in proportion to the largest input, so a patch passes only if
//  - that error stays within the layer's budget, which no NaN or Inf does; and
//  - each output's window holds an input of about that size, as the caller may amplify small ones.
// For a gradient, which is judged by its norm, it is enough that the patch is finite.
// A verdict depends on the patch alone, and so not on the tiles or the threads.
#pragma once

#include "cpu/accuracy/energy.h"
#include "cpu/contraction/winograd/patch_grid.h"

namespace tailfuse::cpu::winograd {

class Screen {
 public:
  Screen(const Kernels& kernels, const Stage& stage, const Form& form, SizeLimit& limit);

  // For another call, whose limit has been set.
  void restart();
  // `energies` are those of the grid's padded box.
  void judge(const PatchGrid& grid, const float* energies);

  bool all_pass() const { return fails_.empty(); }
  bool passes(Index slice, Index row) const { return all_pass() || !fails_[slice * rows_ + row]; }

 private:
  // Along one transformed axis of a patch.
  struct Reach {
    Index points = 1;
    Index stride = 0;
    std::vector<Range> windows{{0, 1}};
  };

  bool tile_is_even(const PatchGrid& grid, const float* energies);
  void judge_patches(const PatchGrid& grid, const float* energies);
  void find_windows(int axis, Index patch, std::vector<Range>& windows) const;
  bool patch_passes(const float* energies);

  const Kernels& kernels_;
  const Stage& stage_;
  const Form& axes_;
  SizeLimit& limit_;
  float most_energy_ = 0;
  float largest_energy_ = 0;    // In a patch that has passed.
  bool padding_alone_ = false;  // Some output's window holds nothing else.
  std::array<Reach, 3> reach_;
  Index rows_ = 0;
  std::vector<bool> fails_;
};

}  // namespace tailfuse::cpu::winograd
