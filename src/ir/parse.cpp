#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <set>
#include <unordered_map>
#include <utility>

#include "ir/dimensions.h"
#include "ir/limits.h"
#include "ir/text_form.h"

namespace tailfuse::ir {
namespace {

constexpr std::string_view kBlanks = " \t";
constexpr std::string_view kPunctuation = "=()[],~@";
constexpr std::string_view kTokenEnds = " \t=()[],~@#";
constexpr std::size_t kLongestQuote = 40;

template <class T>
bool read_number(std::string_view token, T& value) {
  if (token.starts_with('+') && !token.starts_with("+-")) token.remove_prefix(1);
  const char* begin = std::to_address(token.begin());
  const char* end = std::to_address(token.end());
  const auto [stop, error] = std::from_chars(begin, end, value);
  if constexpr (std::is_floating_point_v<T>) {
    // 2^53 + 1 lies halfway between two numbers. The lower would pass for an exact integer.
    if (Index whole = 0;
        std::abs(value) == kLargestExactInteger && read_number(token, whole) && whole % 2 != 0)
      value += std::copysign(2.0, value);
  }
  return error == std::errc{} && stop == end;
}

// Refuses overlong forms and surrogates, as Python does when the text reaches it.
bool is_utf8(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<unsigned char>(text[at++]);
    const int bytes = std::countl_one(lead);
    if (bytes == 0) continue;
    if (bytes == 1 || bytes > 4) return false;
    char32_t code = lead & (0x7F >> bytes);
    for (int i = 1; i < bytes; ++i, ++at) {
      if (at == text.size() || (text[at] & 0xC0) != 0x80) return false;
      code = code << 6 | (text[at] & 0x3F);
    }
    if (code < kLeastOfLength[bytes] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      return false;
    }
  }
  return true;
}

// The tokens of one line.
class Tokens {
 public:
  explicit Tokens(std::string_view line) : rest_(line) { next(); }

  std::string_view peek() const { return token_; }

  std::string_view next() {
    const std::string_view taken = token_;
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kBlanks), rest_.size()));
    token_ = rest_.substr(0, next_length());
    rest_.remove_prefix(token_.size());
    return taken;
  }

  // The text up to a comment, or to a comma or a closing bracket that is no part of a formula.
  std::string_view next_formula() {
    const std::string_view all(token_.data(), token_.size() + rest_.size());
    std::size_t end = 0;
    for (int depth = 0; end < all.size(); ++end) {
      depth += all[end] == '(' ? 1 : all[end] == ')' ? -1 : 0;
      if (depth < 0 || all[end] == ',' || all[end] == ']' || all[end] == '#') break;
    }
    rest_ = all.substr(end);
    next();
    return all.substr(0, end);
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("expected ", quote(token), " but found ", quote(token_));
  }

  void read(Index& value) {
    if (!read_number(token_, value)) fail("expected an integer but found ", quote(token_));
    next();
  }

  void read(double& value) {
    if (!read_number(token_, value)) fail("expected a number but found ", quote(token_));
    next();
  }

  void read(bool& value) {
    value = accept("true");
    if (!value && !accept("false")) fail("expected true or false but found ", quote(token_));
  }

  void read(Dtype& dtype) {
    const std::optional<Dtype> found = find_dtype(&DtypeInfo::in_text, token_);
    if (!found)
      fail("the element type must be f32, bf16, f16, i64, i32, u8 or bool, not ", quote(token_));
    dtype = *found;
    next();
  }

  template <class T>
  void read(std::vector<T>& list) {
    if (accept("[")) {
      read_list("]", [&] { read(list.emplace_back()); });
    } else {
      read(list.emplace_back());
    }
  }

  void read(std::string& text) {
    require(token_.size() >= 2 && token_.starts_with('"') && token_.ends_with('"'),
            "expected a file name in double quotes but found ", quote(token_));
    text = token_.substr(1, token_.size() - 2);
    next();
  }

  template <class ReadItem>
  void read_list(std::string_view close, ReadItem read_item) {
    for (int entries = 0; !accept(close); ++entries) {
      require(entries < kMaxListEntries, "a list exceeds the limit of ", kMaxListEntries,
              " entries");
      read_item();
      if (token_ != close && !accept(",")) {
        fail("expected ',' or ", quote(close), " but found ", quote(token_));
      }
    }
  }

 private:
  // A comment makes an empty token, as the end of the line does.
  std::size_t next_length() const {
    if (rest_.empty()) return 0;
    if (rest_[0] == '"') return std::min(rest_.find('"', 1), rest_.size()) + 1;
    return kPunctuation.find(rest_[0]) != std::string_view::npos ? 1
                                                                 : rest_.find_first_of(kTokenEnds);
  }

  std::string_view rest_;
  std::string_view token_;
};

class Parser {
 public:
  void statement(Tokens tokens) {
    if (tokens.peek().empty()) return;
    require(graph_.outputs().empty(), "nothing may follow the return line");
    const std::string_view first = tokens.next();
    if (first == "tfg" && tokens.peek() != "=") {
      version(tokens);
    } else if (first == "weights" && tokens.peek() != "=") {
      weights(tokens);
    } else if ((first == "dim" || first == "require") && tokens.peek() != "=") {
      require(version_ > 1, "a ", first, " line needs the first line `tfg 2`");
      first == "dim" ? dimension(tokens) : requirement(tokens);
    } else if (first == "return") {
      do {
        require(length(graph_.outputs()) < kMaxListEntries, "the graph exceeds the limit of ",
                kMaxListEntries, " outputs");
        graph_.add_output(find(tokens.next()));
      } while (tokens.accept(","));
    } else {
      definition(first, tokens);
    }
    tokens.expect("");
  }

  Graph finish() {
    require(!graph_.outputs().empty(), "the graph has no return line");
    if (!graph_.dimensions.empty()) check_dimensions(graph_);
    return std::move(graph_);
  }

 private:
  void version(Tokens& tokens) {
    require(graph_.size() == 0 && graph_.weights_file().empty() && graph_.dimensions.empty(),
            "the version line must come first");
    tokens.read(version_);
    require(version_ >= 1 && version_ <= kFormatVersion, "this is format version ", version_,
            ", but this release reads versions 1 to ", kFormatVersion);
  }

  void dimension(Tokens& tokens) {
    const std::string_view name = tokens.next();
    tokens.expect("=");
    Index size = 0;
    tokens.read(size);
    add_dimension(graph_.dimensions, name, size);
  }

  void requirement(Tokens& tokens) {
    Dimensions& dimensions = graph_.dimensions;
    require(length(dimensions.requirements) < kMaxListEntries, "the graph exceeds the limit of ",
            kMaxListEntries, " requirements");
    dimensions.requirements.push_back(parse_requirement(tokens.next_formula(), finder(false)));
    require(dimensions.requirements.back().holds(dimensions.sizes),
            "it does not hold at the sizes of the dim lines");
  }

  FindDimension finder(bool may_add) {
    return [this, may_add](std::string_view name) {
      const int index = find_dimension(graph_.dimensions, name);
      require(index >= 0 || may_add, "dimension ", quote(name), " is not defined");
      return index >= 0 ? index : add_dimension(graph_.dimensions, name, 1);
    };
  }

  // Of `list`, or of `groups` if that is null.
  void read_entry(Tokens& tokens, Node& node, Shape Attributes::* list) {
    Attributes& at = node.attributes;
    Index& value = list != nullptr ? (at.*list).emplace_back() : at.groups;
    if (version_ == 1) return tokens.read(value);
    const Formula formula =
        parse_formula(tokens.next_formula(), finder(node.kind() == Kind::source));
    value = formula.evaluate<Index>(graph_.dimensions.sizes);
    if (!formula.is_constant())
      node.formulas.push_back({list, list != nullptr ? length(at.*list) - 1 : 0, formula});
  }

  void read_sizes(Tokens& tokens, Node& node, Shape Attributes::* list) {
    if (tokens.accept("[")) return tokens.read_list("]", [&] { read_entry(tokens, node, list); });
    read_entry(tokens, node, list);
  }

  // One entry of a pad's list stands for all axes.
  static void spread_formulas(Node& node) {
    const int axes = std::max(length(node.attributes.before), length(node.attributes.after));
    for (const Entry& entry : std::vector(node.formulas)) {
      if (entry.list == nullptr || length(node.attributes.*entry.list) > 1) continue;
      for (int i = 1; i < axes; ++i) node.formulas.push_back({entry.list, i, entry.formula});
    }
  }

  void weights(Tokens& tokens) {
    require(graph_.weights_file().empty(), "a graph has at most one weights line");
    require(graph_.size() == 0, "the weights line must come before the definitions");
    std::string file;
    tokens.read(file);
    check_file_name(file);
    graph_.set_weights_file(std::move(file));
  }

  void definition(std::string_view name, Tokens& tokens) {
    require(is_valid_name(name), quote(name), " is not a valid name");
    tokens.expect("=");
    const bool is_source = tokens.peek() == "input" || tokens.peek() == "param";
    Node node = is_source ? source(tokens) : call(tokens);
    node.name = name;
    const Id id = ids_[name] = graph_.add_checked(std::move(node));
    if (!tokens.accept("@")) return;
    Index offset = 0;
    tokens.read(offset);
    graph_.store_at(id, offset);
    require(!graph_.weights_file().empty(), name, " is stored, but the graph has no weights line");
  }

  Id find(std::string_view name) const {
    const auto found = ids_.find(name);
    if (found != ids_.end()) return found->second;
    if (name.size() <= kMaxNameBytes && is_valid_name(name)) fail(name, " is not defined");
    fail("expected a name but found ", quote(name));
  }

  Node source(Tokens& tokens) {
    Node node{.op = tokens.next() == "input" ? Op::input : Op::param};
    tokens.read(node.attributes.dtype);
    tokens.expect("[");
    tokens.read_list("]", [&] { read_entry(tokens, node, &Attributes::shape); });
    if (tokens.accept("~")) node.draw = draw(tokens);
    return node;
  }

  static Draw draw(Tokens& tokens) {
    Draw draw{.distribution = std::string(tokens.next())};
    const bool uniform = draw.distribution == "uniform";
    const bool bernoulli = draw.distribution == "bernoulli";
    require(uniform || bernoulli || draw.distribution == "normal",
            "expected uniform, normal or bernoulli but found ", quote(draw.distribution));
    tokens.expect("(");
    tokens.read(draw.a);
    tokens.expect(",");
    tokens.read(draw.b);
    tokens.expect(")");
    const bool in_range = bernoulli ? draw.a >= 0 && draw.a <= 1 : draw.b >= (uniform ? draw.a : 0);
    require(std::isfinite(draw.a) && std::isfinite(draw.b) && in_range, draw.distribution, "(",
            draw.a, ", ", draw.b, ") is not a distribution");
    return draw;
  }

  Node call(Tokens& tokens) {
    const std::string_view name = tokens.next();
    const std::optional<Op> op = find_op(name);
    if (!op) fail("unknown op ", quote(name));
    Node node{.op = *op};
    std::set<std::string_view> given;
    tokens.expect("(");
    tokens.read_list(")", [&] {
      const std::string_view word = tokens.next();
      if (tokens.accept("=")) {
        require(info(node.op).takes(word), name, ": has no attribute ", quote(word));
        require(given.insert(word).second, name, ": ", word, " is given twice");
        for_each_attribute<Attributes, TracedAttributes>(
            [&](std::string_view attribute, auto field, auto as_traced) {
              if (attribute != word) return;
              if constexpr (std::is_same_v<decltype(as_traced), Sizes TracedAttributes::*>) {
                read_sizes(tokens, node, field);
              } else if constexpr (std::is_same_v<decltype(as_traced), Size TracedAttributes::*>) {
                read_entry(tokens, node, nullptr);
              } else {
                tokens.read(node.attributes.*field);
              }
            });
        return;
      }
      require(given.empty(), name, ": operands come before attributes, but ", quote(word),
              " follows one");
      double value = 0;
      node.operands.push_back(read_number(word, value)
                                  ? graph_.add_checked({.op = Op::constant, .value = value})
                                  : find(word));
    });
    spread_formulas(node);
    return node;
  }

  Index version_ = 1;
  Graph graph_;
  std::unordered_map<std::string_view, Id> ids_;
};

}  // namespace

std::string quote(std::string_view token) {
  if (token.empty()) return "the end of the line";
  std::string shown = "'";
  for (const char c : token.substr(0, kLongestQuote)) {
    constexpr std::string_view kHex = "0123456789abcdef";
    const auto byte = static_cast<unsigned char>(c);
    shown += byte >= ' ' && byte <= '~' ? std::string(1, c)
                                        : concat("\\x", kHex[byte / 16], kHex[byte % 16]);
  }
  return shown + (token.size() > kLongestQuote ? "...'" : "'");
}

bool is_valid_name(std::string_view name) {
  const auto is_letter = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
  };
  const auto is_later = [&](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '.'; };
  double number = 0;  // "inf" and "nan" are numbers.
  return !name.empty() && is_letter(name[0]) && std::ranges::all_of(name, is_later) &&
         name != "return" && !read_number(name, number);
}

void check_file_name(std::string_view name) {
  const auto is_barred = [](unsigned char c) {
    return c < ' ' || c == 0x7F || c == '"' || c == '/' || c == '\\';
  };
  require(!name.empty() && name != "." && name != ".." && std::ranges::none_of(name, is_barred),
          "the weights file must be a plain name in the graph's folder, with no slash, quote or "
          "control character, not ",
          name.empty() ? "''" : quote(name));
  require(name.size() <= kMaxFileNameBytes, "a file name of ", name.size(),
          " bytes exceeds the limit of ", kMaxFileNameBytes);
  require(is_utf8(name), "the file name ", quote(name), " is not UTF-8");
}

Graph parse(std::string_view text, std::string_view source) {
  require(text.size() <= kMaxTextBytes, source, ": a graph file may hold at most ",
          kMaxTextBytes >> 20, " MiB");
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  Parser parser;
  Index line = 1;
  try {
    require(text.find('\0') == std::string_view::npos, "a graph must be UTF-8 text");
    for (;; ++line) {
      const std::size_t end = std::min(text.find_first_of("\r\n"), text.size());
      parser.statement(Tokens(text.substr(0, end)));
      text.remove_prefix(std::min(end + (text.substr(end, 2) == "\r\n" ? 2 : 1), text.size()));
      if (text.empty()) return parser.finish();
    }
  } catch (const Error& error) {
    fail(source, ":", line, ": ", error.what());
  }
}

}  // namespace tailfuse::ir
