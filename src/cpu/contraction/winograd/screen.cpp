#include "cpu/contraction/winograd/screen.h"

#include "cpu/tile/nest.h"

namespace tailfuse::cpu::winograd {

Screen::Screen(const Kernels& kernels, const Stage& stage, const Form& form, SizeLimit& limit)
    : kernels_(kernels), stage_(stage), axes_(form), limit_(limit) {
  restart();
  for (int a = 0; a < stage.rank(); ++a) {
    const Sliding& sliding = stage.steps[0].sliding[a];
    if (!axes_[a].transformed()) continue;
    for (Index i = 0; i < std::min(sliding.stride * sliding.dilation, sliding.output); ++i) {
      padding_alone_ = padding_alone_ || sliding.taps(i).count == 0 ||
                       sliding.taps(sliding.output - 1 - i).count == 0;
    }
  }
}

void Screen::restart() {
  most_energy_ = static_cast<float>(std::min(std::pow(limit_.most(), 4), 1e38));
  largest_energy_ = 0;
}

void Screen::judge(const PatchGrid& grid, const float* energies) {
  fails_.clear();
  if (grid.slices > 0 && !tile_is_even(grid, energies)) judge_patches(grid, energies);
  limit_.record(size_of(largest_energy_));
}

void Screen::judge_patches(const PatchGrid& grid, const float* energies) {
  rows_ = grid.rows;
  for (Index row = 0; row < grid.rows; ++row) {
    if (grid.is_spare(row)) continue;
    const float* first = energies;
    Index per_slice = 0;
    auto* reach = reach_.begin();
    for (int a = 0; a < stage_.rank(); ++a) {
      if (axes_[a].direct) per_slice = grid.position_stride[a];
      if (a == stage_.lane_axis || axes_[a].direct) continue;
      const Index patch = grid.patch_of(row, a);
      first += (axes_[a].input_of(patch) - grid.padded[a].begin) * grid.position_stride[a];
      if (!axes_[a].transformed()) continue;
      reach->points = axes_[a].points() + (axes_[a].chunks - 1) * axes_[a].taps;
      reach->stride = grid.position_stride[a] * axes_[a].dilation;
      find_windows(a, patch, reach->windows);
      ++reach;
    }
    for (Index slice = 0; slice < grid.slices; ++slice) {
      if (patch_passes(first + slice * per_slice)) continue;
      fails_.resize(grid.slices * grid.rows);
      fails_[slice * grid.rows + row] = true;
    }
  }
}

// If so, each of its patches would pass.
bool Screen::tile_is_even(const PatchGrid& grid, const float* energies) {
  if (padding_alone_ || !grid.has_real) return false;
  Nest nest;
  for (int a = 0; a < stage_.rank(); ++a) {
    if (a == stage_.lane_axis) continue;
    nest.push({grid.real[a].size(), {0, grid.position_stride[a]}});
    energies += (grid.real[a].begin - grid.padded[a].begin) * grid.position_stride[a];
  }
  EnergyRange range;
  nest.run(static_cast<float*>(nullptr), {energies},
           [&](const Plane& plane) { range.add(kernels_, plane); });
  if (!(range.most() <= most_energy_)) return false;
  if (limit_.is_lifted()) return true;
  if (range.most() > 0 && range.least() < std::max(range.floor(), kLeastEnergy)) return false;
  largest_energy_ = std::max(largest_energy_, range.most());
  return true;
}

// The shortest window that starts at each input, among the outputs that the tensor has.
void Screen::find_windows(int a, Index patch, std::vector<Range>& windows) const {
  const Cut& axis = axes_[a];
  windows.clear();
  for (Index j = 0; j < axis.outputs; ++j) {
    const Index first = axis.output_of(patch) + j * axis.phases * axis.dilation;
    const Index phase = std::max<Index>(0, -first);
    if (phase < axis.phases && first + phase < stage_.domain[a])
      windows.push_back(
          {j, j + (axis.chunks > 1 ? stage_.steps[0].sliding[a].kernel : axis.taps_of(phase))});
  }
}

bool Screen::patch_passes(const float* energies) {
  const auto any_within = [&](Range x, Range y, Range z, auto test) {
    for (Index k = z.begin; k < z.end; ++k) {
      for (Index j = y.begin; j < y.end; ++j) {
        const float* line = energies + k * reach_[2].stride + j * reach_[1].stride;
        for (Index i = x.begin; i < x.end; ++i) {
          if (test(line[i * reach_[0].stride])) return true;
        }
      }
    }
    return false;
  };
  EnergyRange range;
  any_within({0, reach_[0].points}, {0, reach_[1].points}, {0, reach_[2].points}, [&](float each) {
    range.add(each);
    return false;
  });
  if (limit_.is_lifted()) return range.most() <= most_energy_;
  if (!(range.most() <= most_energy_) || range.is_faint()) return false;
  const float floor = range.floor();
  for (auto z = reach_[2].windows.begin(); range.least() < floor && z != reach_[2].windows.end();
       ++z) {
    for (const Range y : reach_[1].windows) {
      for (const Range x : reach_[0].windows) {
        if (!any_within(x, y, *z, [=](float each) { return each >= floor; })) return false;
      }
    }
  }
  largest_energy_ = std::max(largest_energy_, range.most());
  return true;
}

}  // namespace tailfuse::cpu::winograd
