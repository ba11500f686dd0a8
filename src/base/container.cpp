#include "base/container.h"

#include <charconv>
#include <fstream>

namespace tailfuse {
namespace {

using ReadFile = std::function<std::string(const std::string&)>;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

bool lists(const std::string& with_commas, const std::string& item) {
  return ("," + with_commas + ",").find("," + item + ",") != std::string::npos;
}

// The positive number that the text starts with, or 0. "max" and -1 stand for no limit.
Index positive_number(const std::string& text) {
  Index number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return std::max<Index>(number, 0);
}

// The process's group under a version 1 controller, or under version 2 for "". A line of
// /proc/self/cgroup is "ID:CONTROLLERS:PATH".
std::optional<std::string> own_group(const std::string& controller, const ReadFile& read) {
  for (const std::string& line : split(read("/proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() >= 3 && lists(fields[1], controller))
      return line.substr(fields[0].size() + fields[1].size() + 2);
  }
  return std::nullopt;
}

// The folders of that group and of its visible ancestors. A line of /proc/self/mountinfo is
// "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS".
std::vector<std::string> group_folders(const std::string& controller, const ReadFile& read) {
  const std::optional<std::string> group = own_group(controller, read);
  if (!group) return {};
  for (const std::string& line : split(read("/proc/self/mountinfo"), '\n')) {
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (controller.empty() ? type != "cgroup2"
                           : type != "cgroup" || !lists(fields.back(), controller))
      continue;
    // A container without a cgroup namespace sees only a subtree, mounted as the whole.
    const std::string root = fields[3] == "/" ? "" : fields[3];
    if (!(*group + "/").starts_with(root + "/")) continue;
    std::vector<std::string> folders = {fields[4]};
    for (const std::string& name : split(group->substr(root.size()), '/')) {
      if (!name.empty()) folders.push_back(folders.back() + "/" + name);
    }
    return folders;
  }
  return {};
}

}  // namespace

ContainerLimits read_container_limits(const ReadFile& read) {
  ContainerLimits limits;
  const auto cap_cpus = [&](const std::string& quota, const std::string& period) {
    if (positive_number(quota) > 0 && positive_number(period) > 0)
      limits.cpus =
          std::min(limits.cpus, ceil_div(positive_number(quota), positive_number(period)));
  };
  const auto cap_memory = [&](const std::string& bytes) {
    if (positive_number(bytes) > 0)
      limits.memory_bytes = std::min(limits.memory_bytes, positive_number(bytes));
  };
  for (const std::string& folder : group_folders("", read)) {
    const std::vector<std::string> fields = split(read(folder + "/cpu.max"), ' ');
    if (fields.size() == 2) cap_cpus(fields[0], fields[1]);
    cap_memory(read(folder + "/memory.max"));
  }
  for (const std::string& folder : group_folders("cpu", read))
    cap_cpus(read(folder + "/cpu.cfs_quota_us"), read(folder + "/cpu.cfs_period_us"));
  for (const std::string& folder : group_folders("memory", read))
    cap_memory(read(folder + "/memory.limit_in_bytes"));
  return limits;
}

const ContainerLimits& container_limits() {
  static const ContainerLimits limits = read_container_limits([](const std::string& path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
  });
  return limits;
}

}  // namespace tailfuse
