// Adds the ops and types of format 3 to a Generator's.
#pragma once

#include "support/generator.h"

namespace tailfuse::testing {

class TypedGenerator : Generator {
 public:
  explicit TypedGenerator(Random& random) : Generator(random) { most_elements_ = 3000; }

  ir::Graph generate_mixed() &&;
  ir::Graph generate_attention() &&;

 private:
  // In random_typed_graph.cpp.
  void add_ops(Index count);
  ir::Graph finish();
  Id mixed_op(Id x);
  Dtype any_type();
  Id typed_source(Dtype dtype, const Shape& shape, ir::Draw draw = {});
  Shape narrowed(Shape shape);  // One that broadcasts to it.
  Id as(Dtype dtype, Id x);
  Id as_floats(Id x);
  Id companion(Id x);
  Id mask_for(Id x);
  Id positions_mask(const Shape& shape);
  Id indices(const Shape& shape, Index extent, bool may_be_negative);
  Id float_map(Id x);
  Id integer_map(Id x);
  Id choice(Id x);
  Id indexing(Id x);
  Id along_axes(Id x);
  Id rearrangement(Id x);
  Id interpolation(Id x);

  // In random_attention.cpp.
  Id product(Id x);
  Id attention(Id q);
  Id heads_of(const Shape& shape);
  Id rotated(Id x);
  Id repeated(Id x, const Shape& q);
  Id regrouped(Id x, const Shape& leading);
  Id scoring(Id scores);
  Id spelled_attention(Id q, Id k, Id v);
};

}  // namespace tailfuse::testing
