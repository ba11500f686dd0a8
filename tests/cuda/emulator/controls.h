// How tests steer the stand-in driver and compiler, and what they can see of them.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "cuda/kernels/types.h"

namespace tailfuse::emulator {

// Runs only these blocks of a grid of this size, in place of what the launch asks for.
struct Excerpt {
  int blocks = 0;
  std::vector<int> chosen{};
};

struct LaunchRecord {
  std::string entry;
  void* stream = nullptr;
  void* context = nullptr;
};

struct Controls {
  int capability = 90;
  int multiprocessors = 4;  // So few that a block gets several tiles of a small problem.
  int shared_bytes = 227 << 10;
  int most_registers = 255;
  bool reversed = false;                      // See BlockLaunch.
  bool may_recompute = true;                  // Otherwise Rare::recomputed is a fault.
  std::map<std::string, Excerpt> excerpts{};  // By entry.
  std::map<std::string, int> failures{};      // The status that a function of the API returns.
  // Plants a bug: the compiler replaces the first text by the second in the kernels' headers.
  std::pair<std::string, std::string> edit{};

  std::map<std::string, int> calls{};  // How often each function of the API was called.
  std::vector<LaunchRecord> launches{};
  std::map<cuda::Rare, long long> rare_paths{};  // The threads that took each.
  // Of the stores that pass through staging. Each instruction's sectors count by themselves.
  long long stored_bytes = 0;
  long long stored_sectors = 0;
  std::string fault{};  // The latest.
};

Controls& controls();

}  // namespace tailfuse::emulator

struct CUctx_st;

// For Python too.
extern "C" {
// cuCtxCreate's parameters differ between releases, so tests use this.
CUctx_st* tailfuse_emulator_new_context(int device);
void tailfuse_emulator_configure(int capability, int multiprocessors, int shared_bytes,
                                 int reversed);
void tailfuse_emulator_plant(const char* text, const char* replacement);
// Lets host memory pass for that of GPU 0, until cuMemFree is called on it.
void tailfuse_emulator_adopt(void* address, std::size_t bytes);
int tailfuse_emulator_launches(const char* entry);
// See Excerpt. The blocks are the first `count`.
void tailfuse_emulator_excerpt(const char* entry, int blocks, int count);
// Sectors that stores touched, over those that their bytes would fill.
double tailfuse_emulator_sector_ratio();
}
