// What emulated kernels call. It includes no standard header, which keeps their compilation short.
#pragma once

namespace tailfuse::emulator {

using Word64 = unsigned long long;

struct Coordinates {
  int thread, block, blocks;
};
extern Coordinates running;

// A GPU keeps the first KiB for itself, and may name the block in the high bits.
inline constexpr unsigned kSharedWindow = 1 << 24;
inline constexpr unsigned kSharedBase = kSharedWindow + 1024;

// Instructions that all 32 lanes of a warp must reach together.
enum class Collective : unsigned char {
  exit,
  sync_warp,
  sync_block,
  ballot,
  warp_max,
  shuffle,
  barrier_wait,
  set_registers,
  load_blocks,
  mma,
  wgmma,
  wgmma_fence,
  wgmma_commit,
  wgmma_wait,
};

struct Request {
  Collective kind = Collective::exit;
  int count = 0;  // A size, the same in all lanes.
  bool bfloat = false;
  bool adds = true;
  Word64 a = 0;
  Word64 b = 0;
  const unsigned* left = nullptr;
  const unsigned* right = nullptr;
  void* result = nullptr;
};

// Suspends the thread until its warp has carried the instruction out. Returns the new `a`.
Word64 converge(const Request& request);

void check_global(const void* address, int bytes);
void read_shared(unsigned address, void* to, int bytes);
void write_shared(unsigned address, const void* from, int bytes);
// All lanes call it. Those that copy nothing pass null. With `narrow`, each float becomes 16 bits.
void copy_out(void* to, unsigned from, int floats, unsigned (*narrow)(float));
void note_rare_path(int why);
void trap();
void barrier_init(unsigned barrier, int arrivals);
void barrier_arrive(unsigned barrier);
void barrier_track_copies(unsigned barrier);
void copy_packet_async(unsigned to, const void* from);
void copy_bulk_async(unsigned to, const void* from, int bytes, unsigned barrier);
void fence_async_proxy();
float power_of_two(float x);
float from_half(unsigned bits);
unsigned to_half(float x);
unsigned to_bfloat(float x);

}  // namespace tailfuse::emulator
