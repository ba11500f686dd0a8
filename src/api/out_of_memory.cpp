#include "api/out_of_memory.h"

#include "base/pool.h"

namespace tailfuse {

void fail_for_memory(std::string_view doing, const ir::Graph& graph) {
  release_idle_buffers();
  Index largest = 0;
  for (Id id = 0; id < graph.size(); ++id)
    largest = std::max(largest, element_count(graph[id].shape));
  throw OutOfMemory(concat("out of memory while ", doing, " a graph of ", graph.size(),
                           " nodes, whose largest tensor takes ", largest * Index{sizeof(float)},
                           " bytes"));
}

void fail_for_memory(std::string_view doing, std::size_t text_bytes) {
  release_idle_buffers();
  throw OutOfMemory(concat("out of memory while ", doing, " a graph of ", text_bytes, " bytes"));
}

}  // namespace tailfuse
