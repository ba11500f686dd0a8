// Plants one bug after another in the real kernels, to show that the emulator finds each kind.
#include <regex>

#include "api/access.h"
#include "cuda/gpu.h"

namespace tailfuse::testing {
namespace {

struct Bug {
  const char* name;
  const char* text;
  const char* replacement;
  const char* symptom;  // A regular expression.
  int capability = 90;
};

const std::vector<Bug> kBugs = {
    {"NoWaitForTheLoader", "ring.wait_full(first + chunk);", "", "races|nothing has written"},
    {"NoWaitForTheConsumers", "ring.wait_empty(i);", "", "a write (races|hits)|deadlock"},
    {"NoProxyFence", "Unit::publish();", "", "no proxy fence"},
    {"NoWgmmaFence", "Unit::begin();", "", "without a wgmma fence"},
    {"StageReleasedWhileItIsRead", "Unit::template wait<kLate>();", "", "still running"},
    {"SumsReadBeforeTheyArrive", "wait<0>();\n  sums.pin();\n  ring.arrive",
     "wait<1>(); ring.arrive", "running"},
    {"NoWaitForABulkCopy", "ptx::barrier_wait(ring.resident_barrier(), 0);", ";", "has landed"},
    {"CopiesThatNoBarrierTracks", "ptx::barrier_track_copies(barrier);", "", "has landed", 80},
    {"NoBlockBarrier", "publish();\n    }\n    ptx::sync_block();", "publish(); }",
     "races|nothing has written"},
    {"NoWarpBarrier", "0}, to);\n      ptx::sync_warp();", "0}, to);", "races|nothing has written"},
    {"MiscountedArrivals", "barrier_init(full(stage), kPipe.team_warps)",
     "barrier_init(full(stage), kPipe.team_warps + 1)", "deadlock"},
    {"RegistersThatNobodyGaveUp", "ptx::shrink_registers<", "ptx::shrink_registers<8 + ",
     "deadlock"},
    {"DivergentCollective", "    Unit::publish();",
     "Unit::publish(); if (lane_index() > 0) ptx::any(true);", "diverge"},
    {"HaloPastTheInput", "h + y < kConv.h.input", "h + y <= kConv.h.input",
     "global memory is out of bounds"},
    {"RingPastSharedMemory", "chunk % kPipe.stages * kPipe.stage_bytes",
     "(chunk % kPipe.stages + kPipe.stages) * kPipe.stage_bytes", "out of bounds, at byte"},
    {"UnmaskedDescriptor", "kPacketBytes & 0x3FFF", "kPacketBytes",
     "bad descriptor|nothing has written|races|out of bounds"},
    {"WrongDescriptor", "kBlockStep = 8", "kBlockStep = 7", "first-use check"},
};

std::ostream& operator<<(std::ostream& out, const Bug& bug) { return out << bug.name; }

// Enough tiles for the ring to wrap, of more than one chunk each.
constexpr const char* kGraph = R"(
  x = input f32[6, 80, 2, 16]
  w = param f32[8, 80, 2, 1]
  y = conv(x, w, padding=[1, 0])
  return y)";

class Emulator : public Gpu, public ::testing::WithParamInterface<Bug> {
 protected:
  std::string symptoms(int capability) {
    use({capability, true});
    controls().multiprocessors = 1;
    const Graph graph = Graph::parse(kGraph);
    const Program program = tooling::compile(graph, options, tuning);
    Random random(1);
    const Arrays inputs = random_inputs(Access::ir(graph), random);
    std::string found;
    for (const bool reversed : {false, true}) {
      controls().reversed = reversed;
      found += error_of([&] { run_on_gpu(program, graph, inputs); }) + controls().fault + "\n";
    }
    return found;
  }
};

TEST_F(Emulator, FindsNothingWithoutABug) {
  for (const int capability : {80, 90}) EXPECT_EQ(symptoms(capability), "no error\nno error\n");
}

TEST_P(Emulator, FindsThePlantedBug) {
  const Bug& bug = GetParam();
  controls().edit = {bug.text, bug.replacement};
  const std::string found = symptoms(bug.capability);
  EXPECT_FALSE(mentions(found, "NVRTC")) << found;
  EXPECT_TRUE(std::regex_search(found, std::regex(bug.symptom))) << found;
}

INSTANTIATE_TEST_SUITE_P(Bugs, Emulator, ::testing::ValuesIn(kBugs),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace tailfuse::testing
