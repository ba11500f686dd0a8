// A cache that keeps the values that were used last.
#pragma once

#include <list>
#include <memory>
#include <mutex>

namespace tailfuse {

// Any number of threads may use it, and none waits while another makes a value.
template <class Value>
class Latest {
 public:
  using Pointer = std::shared_ptr<const Value>;

  // The first that `fits`, or else what `make` returns. It then keeps no more than `most`.
  template <class Fits, class Make>
  Pointer get(Fits fits, Make make, std::size_t most) {
    std::list<Pointer> own;  // What is dropped is freed after the lock.
    {
      const std::scoped_lock lock(mutex_);
      if (move_to_front(fits)) return values_.front();
    }
    own.push_back(make());
    const std::scoped_lock lock(mutex_);
    if (!move_to_front(fits)) values_.splice(values_.begin(), own);
    if (values_.size() > most) own.splice(own.end(), values_, std::prev(values_.end()));
    return values_.front();
  }

  // Or null.
  Pointer at(std::size_t place) {
    const std::scoped_lock lock(mutex_);
    return place < values_.size() ? *std::next(values_.begin(), place) : nullptr;
  }

 private:
  template <class Fits>
  bool move_to_front(Fits fits) {
    for (auto each = values_.begin(); each != values_.end(); ++each) {
      if (!fits(**each)) continue;
      values_.splice(values_.begin(), values_, each);
      return true;
    }
    return false;
  }

  std::mutex mutex_;
  std::list<Pointer> values_;
};

}  // namespace tailfuse
