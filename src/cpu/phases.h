// Sorts a tile's output positions by which taps reach them. Each stride phase of a transposed
// convolution is one such class, and so is each kind of border. Within a class the work is a dense
// matrix product, so no zero is ever multiplied.
#pragma once

#include <map>
#include <mutex>

#include "cpu/tile.h"

namespace tailfuse::cpu {

struct Phase {
  std::vector<TapRun> runs;
  std::vector<Row> rows;
};

// Tiles that differ only by a shift share their phases, so a stage needs few sets of them.
class PhaseTable {
 public:
  using Key = std::array<std::array<Index, 3>, kMaxRank>;

  explicit PhaseTable(const plan::Stage& stage) : stage_(stage) {}

  // The input positions that `out` reads. They are packed densely, channels innermost.
  Box input_box(const Box& out) const;
  Key key(const Box& out, const Box& input) const;
  const std::vector<Phase>& find(const Box& out, const Box& input);

 private:
  std::vector<Phase> build(const Box& out, const Box& input) const;

  const plan::Stage& stage_;
  std::mutex mutex_;
  std::map<Key, std::vector<Phase>> known_;
};

}  // namespace tailfuse::cpu
