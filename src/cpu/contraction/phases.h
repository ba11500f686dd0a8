// Sorts a tile's output positions by which taps reach them. Each stride phase of a transposed
// convolution is one such class, and so is each kind of border. Within a class the work is a dense
// matrix product, so no zero is ever multiplied.
#pragma once

#include <map>
#include <mutex>

#include "cpu/tile/tile.h"

namespace tailfuse::cpu {

struct Phase {
  std::vector<TapRun> runs;
  std::vector<Row> rows;
  Index line = 0;  // As in Product.

  void apply_to(Product& product) const {
    product.rows = rows.data();
    product.row_count = static_cast<Index>(rows.size());
    product.runs = runs.data();
    product.run_count = static_cast<Index>(runs.size());
    product.line = line;
  }
};

// Tiles that differ only by a shift share their phases, so a stage needs few sets of them.
class PhaseTable {
 public:
  using Key = std::array<std::array<Index, 3>, kMaxRank>;

  explicit PhaseTable(const Stage& stage) : stage_(stage) {}

  // The input positions that `out` reads. If packed, they are dense, channels innermost.
  Box input_box(const Box& out) const;
  Key key(const Box& out, const Box& input) const;
  const std::vector<Phase>& find(const Box& out, const Box& input, Index per_channel);

 private:
  std::vector<Phase> build(const Box& out, const Box& input, Index per_channel) const;

  const Stage& stage_;
  std::mutex mutex_;
  std::map<Key, std::vector<Phase>> known_;
};

// One thread's view of the table, which it need not lock while its tiles are alike.
class TilePhases {
 public:
  // A position of the packed input has `per_channel` floats for each channel of a group.
  explicit TilePhases(PhaseTable& table, Index per_channel = 1)
      : table_(table), per_channel_(per_channel) {}

  void move_to(const Box& out);
  Index per_channel() const { return per_channel_; }
  const Box& input_box() const { return input_box_; }
  const std::vector<Phase>& all() const { return *phases_; }

 private:
  PhaseTable& table_;
  Index per_channel_;
  Box input_box_{};
  const std::vector<Phase>* phases_ = nullptr;
  PhaseTable::Key key_{};
};

}  // namespace tailfuse::cpu
