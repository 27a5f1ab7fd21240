// Checks on what Python hands in. A failure arrives there as a ValueError.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace tandem {

template <class... Parts>
[[noreturn]] __attribute__((noinline)) void refuse(const Parts&... parts) {
  std::string message;
  auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      message += std::to_string(part);
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw std::invalid_argument(message);
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) refuse(parts...);
}

// Returns `value` if it lies from `low` to `high`, both included.
inline int in_range(const char* what, int64_t value, int64_t low, int64_t high) {
  require(low <= value && value <= high, what, " is ", value, ", outside ", low, " to ", high);
  return int(value);
}

inline void require_equal(const char* what, int64_t value, int64_t expected) {
  require(value == expected, what, " is ", value, ", not ", expected);
}

// Bounds every width and count, so that sums of a few of them fit an int.
constexpr int kMaxExtent = 1 << 24;

}  // namespace tandem
