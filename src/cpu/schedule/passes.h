// The parts of making a schedule, and of changing one. Each has a file of its own.
#pragma once

#include "cpu/schedule/schedule.h"
#include "plan/agenda.h"

namespace tailfuse::cpu {

struct StridedGraph {
  ir::Graph graph;
  std::vector<Shape> strides;  // Of its sources, and then of its outputs.
};

// The same work on the same memory with longer rows, if there is such a graph.
std::optional<StridedGraph> merge_axes(const ir::Graph& graph, const std::vector<Shape>& strides);

// For each node, whether it never reaches memory, as each stage that needs it computes it again.
std::vector<bool> find_repeated_maps(const Schedule& plan);

// The operand that flows through the node, if the node can be part of an intake.
std::optional<Id> flowing_operand(const ir::Graph& graph, const Node& node);
// Whether the layer is a 1x1 convolution of one sample, whose intake multiplies each channel by a
// number between -1 and 1, as in squeeze-and-excitation. That cannot make a weight overflow.
bool only_gates(const ir::Graph& graph, const Intake& intake, const Node& layer);
inline constexpr int kLongestIntake = 8;
inline bool has_intake(Op op) {
  return op == Op::conv || op == Op::conv_transpose || ir::is_gradient(op);
}

// What each of those ops applies while it reads its input.
std::map<Id, Intake> find_intakes(const Schedule& plan, const std::vector<bool>& repeated);

struct Progress {
  std::vector<bool> repeated;
  std::map<Id, Intake> intakes;
  plan::Agenda agenda;
};

// The stage that starts at `seed` and takes every node it can, without tiles yet. Reductions from
// node `first_open` on span tiles, so their users are left to a later stage.
Stage fuse(const Schedule& plan, const Progress& progress, Id seed, Id first_open, bool is_planar);

struct Offer {
  bool is_forced = false;
  Methods methods{};
};

// What each algorithm offers that the policy does not rule out. The direct one's come first.
std::vector<Offer> offers(const Schedule& plan, const Stage& stage, const Policy& policy);

// Gives the stage this method, without a tile yet.
void adopt(const Schedule& plan, std::shared_ptr<const Method> method, Stage& stage);

// Gives the stage its cheapest method, if it has a contraction, and a tile to go with that.
void choose_method(const Schedule& plan, const Machine& machine, const Policy& policy,
                   Stage& stage);

// What that has decided for a stage with a contraction. It also suits any stage that is alike.
struct Choice {
  std::shared_ptr<const Method> method;
  Axes tile;
  Axes task;
  Loops loops;
  double cycles;
};
Choice choice_of(const Stage& stage);
void follow(const Schedule& plan, const Choice& choice, Stage& stage);

// A box of about so many rows and columns in a linear layer's output, whose rows have many axes.
Axes matrix_box(const Axes& domain, Index rows, Index columns);

// Gives the stage the cheapest tile that a local search finds.
void choose_tile(const Schedule& plan, const Machine& machine, Stage& stage);
// Gives it the tile from which a policy that hurries starts that search. It has no blocks.
void guess_tile(const Schedule& plan, const Machine& machine, Stage& stage);
// Chooses again, for a stage that was tiled for all cores, unless that could change its results.
void tile_for_threads(const Schedule& plan, const Machine& machine, Stage& stage);

// Gives the stage this tile, enlarged as far as its steps require.
void set_tile(const ir::Graph& graph, const Axes& tile, Stage& stage);

// The same, with the choices and the cost that follow from the tile.
void force_tile(const Schedule& plan, const Machine& machine, const Axes& tile, Stage& stage);

// Lets a contraction write its tiles straight to the buffer of the stage's result, if the tail has
// no windows and the result has whole cells side by side. The lines are then fetched while the
// products run, where a store afterwards would wait for them.
void write_through(const Schedule& plan, Stage& stage);
// Hands the method a clamp that follows the sums, or takes it back from one that cannot apply it.
void absorb_clamp(const ir::Graph& graph, Stage& stage);

// What a stage reads from memory, and writes there.
plan::Traffic traffic_of(const ir::Graph& graph, const Stage& stage);

// Makes relays of stages, and gives those other tiles. It comes before there are workspaces.
void find_relays(Schedule& plan, Use use);

// Gives every stored value a workspace. Those of a relay's trays have no size.
void assign_workspaces(Schedule& plan);

// Sets the workspaces' offsets and their total, once the tiles are final. A convolution may then
// write its result over the input that it has finished with: its tasks run in bands, and the result
// lies shifted by enough that no band writes what it or a later one reads.
void lay_out_with_bands(Schedule& plan, int threads, Use use);

// Of the longest sum that the direct method makes.
Index direct_terms(const Stage& stage);

// The fast stages of a pass of training that had better be direct, for their gates' sake.
std::vector<int> stages_at_edges(const Schedule& plan);

// Up to this, a method errs no more than the direct method does in other engines.
double gentle_error(const Stage& stage);

// Those of the methods that may replace the stage's own, and 0 for the direct method, ascending.
std::vector<double> lesser_errors(const Schedule& plan, const Stage& stage);

// The stage with the fastest method within that error. It can run in the old one's
// place.
Stage step_down(const Schedule& plan, const Stage& stage, double most_error);

// Each call follows the errors of fast methods through all that comes after them. This returns
// to the direct method those first layers that save less than that costs. So too those that save
// a few percent before a norm, whose gain may turn out to need a second attempt. And those of
// `stages_at_edges`, which are all that it returns in a step of training.
void drop_unprofitable_methods(Schedule& plan);

}  // namespace tailfuse::cpu
