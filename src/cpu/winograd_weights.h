// Weights at Winograd's points: [block of 16 outputs][slots][direct tap][input channel][16], with
// the slots of the last axis outermost.
#pragma once

#include "cpu/weights.h"

namespace tailfuse::cpu {

PackedWeights transform_weights(const WeightPacker& packer, const plan::Stage& stage, int threads);

Index transformed_floats_per_block(const plan::Stage& stage);

}  // namespace tailfuse::cpu
