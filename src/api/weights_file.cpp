#include "api/weights_file.h"

#include <bit>
#include <filesystem>
#include <map>
#include <set>

#include "api/safetensors.h"

namespace tailfuse {
namespace {

static_assert(std::endian::native == std::endian::little, "stored weights are read as they lie");

using safetensors::Header;
using safetensors::kLengthBytes;
using StoredParams = std::vector<const Node*>;

const char* type_of(const Node& param) { return about(param.dtype).in_safetensors; }
Index bytes_of(const Node& param) { return element_count(param.shape) * about(param.dtype).bytes; }
Index end_of(const Node& param) { return param.offset + bytes_of(param); }

Header read_header(const InputFile& file) {
  require(file.size() >= kLengthBytes, "is too short: it has ", file.size(),
          " bytes, and so no safetensors header");
  std::uint64_t bytes = 0;
  file.read(0, kLengthBytes, &bytes);
  const Index room = std::min(file.size() - kLengthBytes, safetensors::kMaxHeaderBytes);
  require(bytes <= static_cast<std::uint64_t>(room),
          "damaged, cut short, or not a safetensors file: it has ", file.size(),
          " bytes, and says that its header has ", bytes);
  std::string json(bytes, '\0');
  file.read(kLengthBytes, length(json), json.data());
  return safetensors::parse_header(json, file.size());
}

// Whether the params take the first byte and the last, which leaves no room for a header.
bool fill_the_file(const StoredParams& params, const InputFile& file) {
  return std::ranges::any_of(params, [](auto* param) { return param->offset == 0; }) &&
         std::ranges::any_of(params, [&](auto* param) { return end_of(*param) == file.size(); });
}

bool is_named_safetensors(const std::filesystem::path& path) {
  constexpr std::string_view kSuffix = ".safetensors";
  return std::ranges::equal(path.extension().string(), kSuffix, {},
                            [](char c) { return std::tolower(c, std::locale::classic()); });
}

// Why the file has no tensor of the param's name, type and shape; "" if it has.
std::string fault_by_name(const Node& param, const Header& header) {
  const auto found = header.find(param.name);
  if (found == header.end()) return concat("has no tensor named ", param.name);
  const safetensors::Tensor& tensor = found->second;
  if (tensor.dtype != type_of(param))
    return concat(param.name, " has type ", tensor.dtype, ", but the graph expects ",
                  type_of(param));
  if (tensor.shape == param.shape) return "";
  return concat(param.name, " has shape ", tensor.shape, ", but the graph expects ", param.shape);
}

// Whether the offsets are those that `tailfuse convert` gives: of a file with just these tensors,
// in the order of their types and names, after a compact header that is padded to 8 bytes.
bool has_converted_offsets(StoredParams params) {
  // The library puts the types in this order.
  constexpr std::array kOrder = {Dtype::int64,   Dtype::float32, Dtype::int32,  Dtype::bfloat16,
                                 Dtype::float16, Dtype::uint8,   Dtype::boolean};
  std::ranges::sort(params, {}, [&](const Node* param) {
    return std::pair(std::ranges::find(kOrder, param->dtype), std::string_view(param->name));
  });
  const Index start = params.front()->offset;
  Index end = start;
  Index header_bytes = 1;
  for (const Node* param : params) {
    if (param->offset != end) return false;
    end = end_of(*param);
    header_bytes +=
        length(concat('"', param->name, R"(":{"dtype":")", type_of(*param), R"(","shape":[)",
                      join(param->shape, ","), R"(],"data_offsets":[)", param->offset - start, ',',
                      end - start, "]},"));
  }
  // The mark of python/tailfuse/_safetensors.py, which the first release did not write.
  constexpr Index kMarkBytes = length(std::string_view(R"("__metadata__":{"tailfuse":""},)")) + 64;
  return start == kLengthBytes + round_up(header_bytes, 8) ||
         start == kLengthBytes + round_up(header_bytes + kMarkBytes, 8);
}

// Whether one shape only merges or splits the other's axes. A transpose does not.
bool regroups(const Shape& a, const Shape& b) {
  const auto cuts = [](const Shape& shape) {
    std::set<Index> products = {1};
    Index product = 1;
    for (const Index extent : shape) products.insert(product *= extent);
    return products;
  };
  return std::ranges::includes(cuts(a), cuts(b)) || std::ranges::includes(cuts(b), cuts(a));
}

// Whether each offset leads to what it can have meant: the param's namesake, or if it has none,
// whole rows of tensors of its type. Offsets into an earlier save of the file hardly ever do.
bool offsets_hold(const StoredParams& params, const Header& header) {
  std::map<Index, const safetensors::Tensor*> by_end;
  for (const auto& [name, tensor] : header) {
    if (tensor.end > tensor.begin) by_end[tensor.end] = &tensor;
  }
  return std::ranges::all_of(params, [&](const Node* param) {
    if (bytes_of(*param) == 0) return true;
    if (const auto found = header.find(param->name); found != header.end()) {
      const safetensors::Tensor& tensor = found->second;
      return tensor.dtype == type_of(*param) && tensor.begin == param->offset &&
             tensor.end == end_of(*param) && regroups(tensor.shape, param->shape);
    }
    for (Index at = param->offset; at < end_of(*param);) {
      const auto next = by_end.upper_bound(at);
      if (next == by_end.end() || next->second->dtype != type_of(*param)) return false;
      const safetensors::Tensor& tensor = *next->second;
      const Index row =
          about(param->dtype).bytes * (tensor.shape.size() > 1 ? tensor.shape.back() : 1);
      const Index stop = std::min(tensor.end, end_of(*param));
      if (at < tensor.begin || (at - tensor.begin) % row != 0 || (stop - at) % row != 0)
        return false;
      at = stop;
    }
    return true;
  });
}

// False if the graph was written by hand to go by its offsets, and they hold. `is_pair` says that
// the two files share a stem, as those that `tailfuse convert` writes do.
bool goes_by_name(const StoredParams& params, const Header& header, bool is_pair) {
  for (const Node* param : params) {
    const std::string fault = fault_by_name(*param, header);
    if (fault.empty()) continue;
    const bool is_converted = is_pair && has_converted_offsets(params);
    require(!is_converted && offsets_hold(params, header), fault);
    return false;
  }
  return true;
}

}  // namespace

WeightsFile::WeightsFile(const ir::Graph& graph, const std::string& graph_path)
    : path_(graph_path.substr(0, graph_path.rfind('/') + 1) + graph.weights_file()),
      file_(path_),
      offsets_(graph.size(), -1) {
  StoredParams params;
  for (const Id id : graph.sources()) {
    if (graph[id].offset >= 0) params.push_back(&graph[id]);
  }
  if (params.empty()) return;

  std::optional<Header> header;
  try {
    header = read_header(file_);
  } catch (const Error& error) {
    require(!is_named_safetensors(path_) || fill_the_file(params, file_), path_, ": ",
            error.what());
  }
  const bool is_pair =
      std::filesystem::path(path_).stem() == std::filesystem::path(graph_path).stem();
  try {
    if (header && !goes_by_name(params, *header, is_pair)) header.reset();
  } catch (const Error& error) {
    fail(path_, ": ", error.what());
  }

  for (const Id id : graph.sources()) {
    const Node& param = graph[id];
    if (param.offset < 0) continue;
    offsets_[id] = header ? header->at(param.name).begin : param.offset;
    require(header || end_of(param) <= file_.size(), path_, ": is too short: it has ", file_.size(),
            " bytes, but ", param.name, " of shape ", param.shape, " takes those from ",
            param.offset, " to ", end_of(param));
  }
}

void WeightsFile::read(const Node& param, Id id, void* into) const {
  file_.read(offsets_.at(id), bytes_of(param), into);
}

}  // namespace tailfuse
