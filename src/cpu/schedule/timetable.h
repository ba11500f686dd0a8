// When each stage of a relay runs which of its tiles, and which rows the trays hold meanwhile.
#pragma once

#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu {

// A sample passes through a relay in turns, one for each row of the last stage's tiles.
class Timetable {
 public:
  struct Held {
    Range rows;      // All that a turn touches, if it is a thread's first.
    Index kept = 0;  // Otherwise, those before this one are no longer needed.
  };

  // `stages` are the relay's. The table holds only these turns, and numbers them from 0.
  Timetable(const ir::Graph& graph, const Relay& relay, std::span<const Stage> stages, Range turns);

  Index turns() const { return length(tiles_.back()); }
  // The rows of tiles that a stage, counted from the relay's first, runs in a turn.
  Range tiles(int stage, Index turn, bool follows_on) const;
  const Held& held(int tray, Index turn) const { return held_[tray][turn]; }
  Index most_rows(int tray) const;

 private:
  std::vector<std::vector<Range>> tiles_;
  std::vector<std::vector<Held>> held_;
};

}  // namespace tailfuse::cpu
