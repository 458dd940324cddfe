#pragma once

#include <cstdint>

__device__ inline std::int64_t now_ns() {
  std::int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline void sleep_for(std::int64_t duration_ns) {
  const std::int64_t start_ns = now_ns();
  while (now_ns() - start_ns < duration_ns) __nanosleep(1000);
}
