// One rule a file.
#pragma once

#include "rewrite/editor.h"

namespace tailfuse::rewrite {

std::optional<Id> drop_norm_addend(Editor& editor, const Node& node);
std::optional<Id> spell_out(Editor& editor, const Node& node);
std::optional<Id> drop_true_masks(Editor& editor, const Node& node);
std::optional<Id> sink_broadcast(Editor& editor, const Node& node);
std::optional<Id> float_masks(Editor& editor, const Node& node);
std::optional<Id> fuse_attention(Editor& editor, const Node& node);
std::optional<Id> fuse_rotary(Editor& editor, const Node& node);
std::optional<Id> lower(Editor& editor, const Node& node);
std::optional<Id> sink_reshape(Editor& editor, const Node& node);
std::optional<Id> hoist_reshape(Editor& editor, const Node& node);
std::optional<Id> sink_permute(Editor& editor, const Node& node);
std::optional<Id> split_stride(Editor& editor, const Node& node);
std::optional<Id> absorb_pad(Editor& editor, const Node& node);
std::optional<Id> pad_ahead(Editor& editor, const Node& node);
std::optional<Id> merge_phases(Editor& editor, const Node& node);
std::optional<Id> merge_hardswish(Editor& editor, const Node& node);
std::optional<Id> merge_maps(Editor& editor, const Node& node);
std::optional<Id> hoist_max_pool(Editor& editor, const Node& node);
std::optional<Id> hoist_avg_pool(Editor& editor, const Node& node);
std::optional<Id> hoist_sum(Editor& editor, const Node& node);
std::optional<Id> hoist_gather(Editor& editor, const Node& node);
std::optional<Id> fold_scale(Editor& editor, const Node& node);
std::optional<Id> fold_sum(Editor& editor, const Node& node);
std::optional<Id> fold_avg_pool(Editor& editor, const Node& node);
std::optional<Id> fold_upsample(Editor& editor, const Node& node);
std::optional<Id> fold_bias(Editor& editor, const Node& node);
std::optional<Id> multiply_by_reciprocal(Editor& editor, const Node& node);
std::optional<Id> round_in_product(Editor& editor, const Node& node);
std::optional<Id> widen_for_routines(Editor& editor, const Node& node);

// Contractions of float32 get `least_precision`.
TracedGraph widened(const TracedGraph& graph, Dtype least_precision);
// Gives the outputs these types again.
void convert_outputs(TracedGraph& graph, const std::vector<Dtype>& types);

// The elements that share a norm's statistics: all along `axes`, and within each of `groups`
// groups of axis 1 if that is above 1.
Attributes normalised_elements(const Node& norm);

}  // namespace tailfuse::rewrite
