#include "base/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace tailfuse {

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail(path_, ": ", std::generic_category().message(errno));
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(path_, ": is not a regular file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(Index offset, Index bytes, void* into) const {
  for (Index done = 0; done < bytes;) {
    const ssize_t got = pread(descriptor_, static_cast<char*>(into) + done,
                              static_cast<std::size_t>(bytes - done), offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail(path_, ": ", std::generic_category().message(errno));
    require(got > 0, path_, ": ended after ", offset + done, " of its ", size_, " bytes");
    done += got;
  }
}

}  // namespace tailfuse
