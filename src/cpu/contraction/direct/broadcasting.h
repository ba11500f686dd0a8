// The main direct method. Its lanes hold output channels, which all take one input.
#pragma once

#include "cpu/schedule/stage.h"

namespace tailfuse::cpu::direct {

// How the description of each direct method starts.
std::string direct_name(const Stage& stage);

class Broadcasting : public Method {
 public:
  explicit Broadcasting(const Contraction& layer);

  std::string describe(const Stage& stage) const override;
  Cost cost(const Stage& stage, const Piece& tile) const override;
  bool packs(const Stage& stage) const override;
  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override;

 protected:
  struct Work {
    Index channels;
    double positions = 1;
    double phases = 1;
    double taps = 1;  // Of one position, on average.
    double panels = 1;
    double depth_steps = 1;
  };

  virtual double product_cycles(const Stage& stage, const Work& work, const Machine& machine) const;
};

}  // namespace tailfuse::cpu::direct
