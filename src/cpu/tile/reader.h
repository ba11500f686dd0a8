// Reads boxes of a stage's input through its intake, with the lane axis innermost.
#pragma once

#include "cpu/tile/tile.h"
#include "ir/index_map.h"

namespace tailfuse::cpu {

// What the threads of one call share.
struct IntakeOperands {
  // `tensors` has one for each node.
  IntakeOperands(const ir::Graph& graph, const Intake& intake, std::span<const Tensor> tensors);
  // For another call, in which only their data may differ.
  void bind(std::span<const Tensor> tensors);

  // A number for each sample and channel. With no values, it is what flows through the map.
  struct Operand {
    std::vector<float> values{};  // Padded, so that a whole cell can be read from any channel.
    Index per_sample = 0;
    Index per_channel = 0;
    Id node = -1;  // Unless it is a constant.
    Index channels = 1;
  };
  struct Map {
    Op op;
    std::vector<Operand> operands{};
  };

  Id source_node;
  Tensor source;
  std::array<std::vector<ir::IndexMap>, kMaxRank> gathers{};  // For each axis, the last first.
  bool has_gathers = false;
  float fill = 0;
  // They are the same at every position, so it does not matter that the gathers run before them.
  std::vector<Map> maps{};
};

class Reader {
 public:
  Reader(const TileLayout& layout, const IntakeOperands& intake)
      : layout_(layout), intake_(intake) {}

  // Writes the box's own lanes and no others. `strides` are those of the positions.
  void read(const Box& box, float* to, const Strides& strides);
  // The same for lanes that lie side by side in a tile, whose cells it fills.
  void read_cells(const Box& box, float* to, const Strides& strides);

  // Where a box starts in the source. That is its first value, if there is no intake.
  Address locate(const Box& box) const;
  // The Stretches that cover a box, unless that is hard to tell.
  void list_stretches(const Box& box, std::vector<const float*>& starts) const;

 private:
  // Evenly spaced indices of a box that read evenly spaced ones of the source, or the fill.
  struct Run {
    Index first = 0;
    Index count = 1;
    Index step = 1;
    Index source = 0;
    Index source_step = 1;
  };
  // On the lane axis, the lanes to read count from the start of its run.
  using Piece = std::array<Run, kMaxRank>;

  const std::vector<Run>& runs(int axis, Range range);
  void read_pieces(const Box& box, Piece& piece, int level, float* to, const Strides& strides);
  void read_piece(const Piece& piece, Index sample, Range lanes, float* to, const Strides& strides);
  void copy_piece(const Piece& piece, Range lanes, float* to, const Strides& strides) const;
  // To what lies at `to`, unless the first takes it from the source.
  void apply_maps(const Piece& piece, Index sample, Range lanes, float* to, const Strides& strides,
                  bool from_source) const;

  TileLayout layout_;
  const IntakeOperands& intake_;
  Box covered_{};  // By runs_.
  std::array<std::vector<Run>, kMaxRank> runs_;
  Scratch cells_;
};

}  // namespace tailfuse::cpu
