// Integers and bools, and what generic kernels do by computed indices or along an axis. In a
// register, every type but the floats is a Long.
#pragma once

#include "cuda/kernels/generic.h"
#include "math/integers.h"

namespace tailfuse::cuda {

namespace integers = math::integers;

// What an element of type T keeps of a result.
template <class T>
TAILFUSE_INLINE Long wrapped(Long x) {
  if constexpr (kIsBool<T>) return x & 1;
  return static_cast<T>(x);
}

template <class T>
TAILFUSE_INLINE auto cast(Long x) {
  if constexpr (kIsFloat<T>) {
    return Real(static_cast<float>(x));
  } else {
    return Long{static_cast<T>(x)};
  }
}

template <class T>
TAILFUSE_INLINE Long cast(Real x) {
  if constexpr (kIsBool<T>) return Long{x.value != 0};
  return cast<T>(integers::from_float(x.value, sizeof(T) == 4 ? 32 : 64));
}

// Any thread that meets a bad value writes it, so the record keeps one of them. Where no host waits
// to read a record, there is none, and the kernel stops the stream instead.
TAILFUSE_INLINE void reject(Rejection* records, int which, Long value) {
  if (records == nullptr) return ptx::trap();
  ptx::store(&records[which].value, value);
  ptx::store(&records[which].is_set, Long{1});
}

// These two give a harmless value in the place of a bad one.
template <Long kLeast, Long kExtent>
TAILFUSE_INLINE Long checked_index(Long index, Rejection* records, int which) {
  if (index >= kLeast && index < kExtent) return index < 0 ? index + kExtent : index;
  reject(records, which, index);
  return 0;
}

TAILFUSE_INLINE Long checked_divisor(Long dividend, Long divisor, Rejection* records, int which) {
  if (divisor != 0) return divisor;
  reject(records, which, dividend);
  return 1;
}

// Indices may repeat, so each thread takes one point of the other axes through all picks, in order.
template <class Others, class Picks, class Body>
TAILFUSE_INLINE void for_each_pick(Body body) {
  for_each_point<Others>([&](const auto& other) {
    for (Long i = 0; i < Picks::kCount; ++i) body(Picks::place(other, Picks::point(i)));
  });
}

// A state along an axis starts from one term and its place, and can take in another state.
// Floats are summed in float64, and integers wrap.
template <class T, bool kMultiplies>
struct Running {
  static TAILFUSE_INLINE double widened(Real x) { return x.value; }
  static TAILFUSE_INLINE Long widened(Long x) { return x; }

  TAILFUSE_INLINE Running(Loaded<T> x, Long /*place*/) : total(widened(x)) {}
  TAILFUSE_INLINE void take(const Running& other) {
    if constexpr (kIsFloat<T>) {
      total = kMultiplies ? total * other.total : total + other.total;
    } else {
      total = kMultiplies ? integers::mul(total, other.total) : integers::add(total, other.total);
    }
  }
  TAILFUSE_INLINE void swap_lanes(int mask) { total = ptx::shuffle_xor(total, mask); }
  TAILFUSE_INLINE Loaded<T> result() const { return static_cast<T>(total); }

  decltype(widened(Loaded<T>())) total;
};

// The first of the best, where NaN beats all.
template <class T, bool kLargest, bool kGivesPlace>
struct Best {
  static TAILFUSE_INLINE float plain(Real x) { return x.value; }
  static TAILFUSE_INLINE Long plain(Long x) { return x; }

  TAILFUSE_INLINE Best(Loaded<T> x, Long k) : best(plain(x)), place(k) {}
  TAILFUSE_INLINE bool beats(const Best& other) const {
    return other.best == other.best && !(kLargest ? best <= other.best : best >= other.best);
  }
  TAILFUSE_INLINE void take(const Best& other) {
    if (other.beats(*this) || (!beats(other) && other.place < place)) *this = other;
  }
  TAILFUSE_INLINE void swap_lanes(int mask) {
    best = ptx::shuffle_xor(best, mask);
    place = ptx::shuffle_xor(place, mask);
  }
  TAILFUSE_INLINE Long result() const { return kGivesPlace ? place : static_cast<Long>(best); }

  decltype(plain(Loaded<T>())) best;
  Long place;
};

// Calls finish(point, result so far) all along each of the `Lines`. A thread takes a whole line.
template <class State, class Input, class Lines, int kAxis, Long kExtent, class Finish>
TAILFUSE_INLINE void scan(const Arguments& args, Finish finish) {
  for_each_point<Lines>([&](typename Input::At at) {
    State state(Input::load(args, at), 0);
    for (Long& k = at.at[kAxis]; k < kExtent; ++k) {
      if (k > 0) state.take(State(Input::load(args, at), k));
      finish(at, state.result());
    }
  });
}

// Calls finish(point, result) for each line. `kTeam` lanes share one, and each has a term.
template <class State, class Input, class Lines, int kAxis, Long kExtent, int kTeam, class Finish>
TAILFUSE_INLINE void reduce_lines(const Arguments& args, Finish finish) {
  const int member = ptx::thread_index() % kTeam;
  for (Long line = grid_thread() / kTeam; line < Lines::kCount; line += grid_threads() / kTeam) {
    const auto term = [&, at = Lines::point(line)](Long k) {
      auto moved = at;
      moved.at[kAxis] = k;
      return State(Input::load(args, moved), k);
    };
    State state = term(member);
    for (Long k = member + kTeam; k < kExtent; k += kTeam) state.take(term(k));
    for (int mask = 1; mask < kTeam; mask *= 2) {
      State other = state;
      other.swap_lanes(mask);
      state.take(other);
    }
    if (member == 0) finish(Lines::point(line), state.result());
  }
}

// With 2 taps it is linear, and with 4 cubic. Both grids are measured from `origin` before index 0.
template <class Input, int kAxis, Long kInputs, int kTaps>
TAILFUSE_INLINE Real interpolate(const Arguments& args, typename Input::At at, double origin,
                                 double spacing) {
  constexpr double kFirstPlace = kTaps == 2 ? 0 : -1;
  const double unbounded = (static_cast<double>(at.at[kAxis]) + origin) * spacing - origin;
  const double place = least(most(unbounded, kFirstPlace), static_cast<double>(kInputs));
  const Long below = place < 0 ? -1 : static_cast<Long>(place);
  const auto beyond = static_cast<float>(place - static_cast<double>(below));
  Real sum = 0;
  TAILFUSE_UNROLL
  for (int tap = 1 - kTaps / 2; tap <= kTaps / 2; ++tap) {
    const float d = tap <= 0 ? beyond - static_cast<float>(tap) : static_cast<float>(tap) - beyond;
    const float weight = kTaps == 2             ? 1 - d
                         : tap == 0 || tap == 1 ? (1.25f * d - 2.25f) * d * d + 1
                                                : -0.75f * (d - 1) * (d - 2) * (d - 2);
    at.at[kAxis] = least(most<Long>(below + tap, 0), kInputs - 1);
    sum = sum + Input::load(args, at) * weight;
  }
  return sum;
}

}  // namespace tailfuse::cuda
