// Runs the maps between attention's first product and its softmax, on one block at a time.
#pragma once

#include "cpu/routine/attention/block.h"

namespace tailfuse::cpu::attention {

class Scorer {
 public:
  explicit Scorer(const Job& job);

  // Whether the last map is a mask that may hide whole keys.
  bool has_mask() const { return mask_.value >= 0; }
  Index room_floats() const { return room_floats_; }

  // A block takes these in turn. `room` is the thread's own, and the scores lie at its start.
  void prepare(const Queries& queries, Range keys, float* room) const;
  // Without the keys at either end whose weights are sure to be 0, if the scores are modest.
  Range visible(const Queries& queries, Range keys, const Running* running,
                const float* room) const;
  // For scores from key `skipped` of the block on. Returns where their results lie.
  float* apply(const Queries& queries, Index skipped, Index count, float* room) const;

 private:
  // The scores, a further operand, or the result of a map.
  struct Value {
    bool needs_scores = false;
    bool by_query = false;
    bool by_key = false;
    Index offset = 0;  // In the room.

    Index per_slab() const { return !by_query ? 0 : by_key ? kPerSlab : kCell; }
    Index per_key() const { return by_key ? kCell : 0; }
  };

  struct Mask {
    int value = -1;
    bool is_added = false;  // Otherwise it picks between the score and `fill`.
    bool hides_where_true = false;
    float fill = 0;
  };

  int value_of(int argument) const;
  void give_room(int value);
  void find_mask();
  void load(int operand, const Queries& queries, Range keys, float* room) const;
  bool adds_nothing(Index skipped, Index count, const float* room) const;
  void run_map(int map, Index slabs, Index skipped, Index count, float* room) const;

  const Job& job_;
  const std::vector<ir::Scoring::Map>& maps_;
  int first_map_;
  std::vector<Value> values_;  // By the position of an operand, and then by map.
  Index room_floats_ = 0;
  Mask mask_;
};

}  // namespace tailfuse::cpu::attention
