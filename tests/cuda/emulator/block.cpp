#include "cuda/emulator/block.h"

#include <algorithm>
#include <set>

#include "base/sizes.h"
#include "cuda/emulator/barriers.h"
#include "cuda/emulator/controls.h"
#include "cuda/emulator/fiber.h"
#include "cuda/emulator/tensor_cores.h"

namespace tailfuse::emulator {

Coordinates running;

namespace {

constexpr int kRegistersPerMultiprocessor = 1 << 16;

struct Warp {
  Requests lanes{};
  Clock clock{};
  WgmmaQueue wgmma{};
  bool waiting = false;  // Its lanes have reached an instruction that is not yet carried out.
  bool done = false;
  int registers = 0;
  int block_syncs = 0;  // That it has reached.
  int wgmma_fences = 0;
};

class Block {
 public:
  Block(const BlockLaunch& launch, SharedMemory& shared)
      : memory(shared), barriers(shared), launch_(launch), warps_(launch.threads / 32) {
    memory.reset(launch.shared_bytes);
    for (int w = 0; w < length(warps_); ++w) {
      warps_[w].clock[w] = 1;
      warps_[w].registers = launch.registers;
    }
  }

  void run(std::deque<Fiber>& fibers) {
    while (!std::ranges::all_of(warps_, &Warp::done)) {
      bool moved = false;
      for (int i = 0; !moved && i < length(warps_); ++i)
        moved = advance(in_order(i, length(warps_)), fibers);
      if (!moved) raise_fault("deadlock: every warp that is left is waiting");
    }
    if (barriers.has_copies_in_flight()) raise_fault("the block ends with copies in flight");
  }

  void run_kernel() const { launch_.kernel(launch_.arguments); }
  Request& request() { return warps_[running.thread / 32].lanes[running.thread % 32]; }

  Actor thread() const {
    return {running.thread / 32, running.thread % 32, warps_[running.thread / 32].clock};
  }

  void require_sm_90a() const {
    if (!launch_.has_wgmma) raise_fault("an instruction of sm_90a on another GPU");
  }

  // A lane's n-th call since the warp last met is the same instruction as any other lane's n-th.
  void note_store(const void* to, int bytes) {
    const int instruction = stores_of_lane_++;
    if (to == nullptr) return;
    sectors_.emplace(instruction, reinterpret_cast<std::uintptr_t>(to) / 32);
    controls().stored_bytes += bytes;
  }

  SharedMemory& memory;
  Barriers barriers;

 private:
  int in_order(int i, int count) const { return launch_.reversed ? count - 1 - i : i; }

  // Takes the warp through one collective instruction, or up to it if that has to wait.
  bool advance(int w, std::deque<Fiber>& fibers) {
    Warp& warp = warps_[w];
    if (warp.done) return false;
    const bool was_waiting = warp.waiting;
    for (int i = 0; !was_waiting && i < 32; ++i) {
      running.thread = 32 * w + in_order(i, 32);
      stores_of_lane_ = 0;
      fibers[running.thread].resume();
    }
    controls().stored_sectors += std::ssize(sectors_);
    sectors_.clear();
    running.thread = 32 * w;
    if (!was_waiting) note_arrival(warp);
    warp.waiting = !execute(w);
    return !was_waiting || !warp.waiting;
  }

  void note_arrival(Warp& warp) {
    const Request& first = warp.lanes[0];
    for (const Request& lane : warp.lanes) {
      if (lane.kind != first.kind || lane.count != first.count ||
          (first.kind == Collective::barrier_wait && lane.a != first.a))
        raise_fault("the lanes of a warp diverge at a collective instruction");
    }
    if (first.kind == Collective::wgmma_fence) ++warp.wgmma_fences;
    if (first.kind == Collective::sync_block) {
      join(synced_, warp.clock);
      ++warp.block_syncs;
    }
  }

  bool execute(int w) {
    Warp& warp = warps_[w];
    const Request first = warp.lanes[0];
    const Actor actor{w, kWholeWarp, warp.clock};
    if (first.kind >= Collective::wgmma || first.kind == Collective::set_registers)
      require_sm_90a();
    switch (first.kind) {
      case Collective::exit:
        if (!warp.wgmma.is_idle()) raise_fault("a warp ends while its wgmma is running");
        warp.done = true;
        break;
      case Collective::sync_block:
        for (const Warp& other : warps_) {
          if (other.block_syncs < warp.block_syncs) return false;
        }
        join(warp.clock, synced_);
        [[fallthrough]];
      case Collective::sync_warp:
        ++warp.clock[w];
        break;
      case Collective::ballot:
      case Collective::warp_max:
      case Collective::shuffle:
        exchange(warp.lanes);
        break;
      case Collective::barrier_wait:
        return barriers.try_wait(w, warp.clock, first.a, first.count);
      case Collective::set_registers:
        return set_registers(warp, first.count);
      case Collective::load_blocks:
        load_blocks(memory, actor, warp.lanes);
        break;
      case Collective::mma:
        mma(warp.lanes);
        break;
      case Collective::wgmma_fence:  // It holds a warp until all of its warpgroup are there.
        for (int other = w / 4 * 4; other < w / 4 * 4 + 4; ++other) {
          if (warps_.at(other).wgmma_fences < warp.wgmma_fences) return false;
        }
        warp.wgmma.fence();
        break;
      case Collective::wgmma:
        warp.wgmma.issue(memory, actor, warp.lanes);
        break;
      case Collective::wgmma_commit:
        warp.wgmma.commit();
        break;
      case Collective::wgmma_wait:
        warp.wgmma.wait(memory, actor, first.count);
        break;
    }
    return true;
  }

  static void exchange(Requests& lanes) {
    std::array<Word64, 32> given{};
    Word64 votes = 0;
    for (int lane = 0; lane < 32; ++lane) {
      given[lane] = lanes[lane].a;
      votes |= (given[lane] & 1) << lane;
    }
    const Word64 largest = std::ranges::max(given);
    for (Request& lane : lanes) {
      lane.a = lane.kind == Collective::ballot     ? votes
               : lane.kind == Collective::warp_max ? largest
                                                   : given[lane.b % 32];
    }
  }

  // A warp can only take registers that its block was given and another warp has let go.
  bool set_registers(Warp& warp, int count) {
    if (count - warp.registers > spare_registers_) return false;
    spare_registers_ -= count - warp.registers;
    warp.registers = count;
    return true;
  }

  const BlockLaunch& launch_;
  std::vector<Warp> warps_;
  Clock synced_{};
  int spare_registers_ = 0;
  int stores_of_lane_ = 0;
  std::set<std::pair<int, std::uintptr_t>> sectors_;  // With the instruction that writes each.
};

Block* active = nullptr;

[[noreturn]] void run_threads() {
  for (;;) {
    active->run_kernel();
    converge({.kind = Collective::exit});
  }
}

}  // namespace

void run_block(const BlockLaunch& launch, int block) {
  static SharedMemory memory;
  static std::deque<Fiber> fibers;
  if (launch.threads % 32 != 0 || launch.threads > 32 * kMostWarps ||
      launch.threads * launch.registers > kRegistersPerMultiprocessor)
    raise_fault(concat("the emulator cannot run blocks of ", launch.threads, " threads"));
  while (length(fibers) < launch.threads) fibers.emplace_back().restart(run_threads);

  Block state(launch, memory);
  active = &state;
  running = {.thread = 0, .block = block, .blocks = launch.blocks};
  try {
    state.run(fibers);
  } catch (Fault& fault) {
    for (Fiber& fiber : fibers) fiber.restart(run_threads);
    fault.message += concat(" (block ", block, ", thread ", running.thread, ")");
    active = nullptr;
    throw;
  }
  active = nullptr;
}

Word64 converge(const Request& request) {
  Request& own = active->request();
  own = request;
  Fiber::suspend();
  return request.kind == Collective::exit ? 0 : own.a;  // After an exit, `own` is gone.
}

void read_shared(unsigned address, void* to, int bytes) {
  __builtin_memcpy(to, active->memory.read(active->thread(), address, bytes), bytes);
}

void write_shared(unsigned address, const void* from, int bytes) {
  active->memory.write(active->thread(), address, from, bytes);
}

void copy_out(void* to, unsigned from, int floats, unsigned (*narrow)(float)) {
  const int bytes = floats * (narrow != nullptr ? 2 : 4);
  active->note_store(to, bytes);
  if (to == nullptr) return active->memory.glance(from, 4 * floats);
  check_global(to, bytes);
  if (narrow == nullptr) return read_shared(from, to, bytes);
  std::array<float, 4> staged{};
  read_shared(from, staged.data(), 4 * floats);
  for (int i = 0; i < floats; ++i)
    static_cast<std::uint16_t*>(to)[i] = static_cast<std::uint16_t>(narrow(staged.at(i)));
}

void trap() { raise_fault("the kernel trapped"); }

void note_rare_path(int why) {
  const auto rare = static_cast<cuda::Rare>(why);
  ++controls().rare_paths[rare];
  if (rare == cuda::Rare::recomputed && !controls().may_recompute)
    raise_fault("sums are computed again in plain float32");
}

void barrier_init(unsigned barrier, int arrivals) {
  active->barriers.init(active->thread(), barrier, arrivals);
}

void barrier_arrive(unsigned barrier) { active->barriers.arrive(active->thread(), barrier); }

void barrier_track_copies(unsigned barrier) {
  active->barriers.track_copies(active->thread(), barrier);
}

void copy_packet_async(unsigned to, const void* from) {
  active->barriers.copy_packet(active->thread(), to, from);
}

void copy_bulk_async(unsigned to, const void* from, int bytes, unsigned barrier) {
  active->require_sm_90a();
  active->barriers.copy_bulk(active->thread(), to, from, bytes, barrier);
}

void fence_async_proxy() {
  active->require_sm_90a();
  active->memory.fence(active->thread());
}

}  // namespace tailfuse::emulator
