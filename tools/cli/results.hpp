// A measurement as text and as JSON, for the verbs that report one.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <string>

#include "measure/harness.hpp"
#include "table.hpp"

namespace tilepipe::cli {

inline Json to_json(const Measurement& result) {
  return {{"backend", result.route.backend},
          {"plan", result.route.plan ? Json(describe(*result.route.plan)) : Json()},
          {"tuned", result.route.tuned},
          {"dequantizes", result.dequantizes},
          {"relative_error", result.error},
          {"error_limit", result.error_limit},
          {"latency_us", result.latency_us}};
}

/// Such as "hopper, tuned" or "cublaslt, dequantising", from the fields of to_json().
inline std::string describe_route(const Json& result) {
  return result["backend"].get<std::string>() + (result["tuned"] == true ? ", tuned" : "") +
         (result["dequantizes"] == true ? ", dequantising" : "");
}

inline std::string describe_error(const Measurement& result) {
  return fmt::format("{:.2e} against FP32 (limit {:.1e}): {}", result.error, result.error_limit,
                     result.passed() ? "ok" : "FAILED");
}

/// The last step of a verb that has one result.
inline void fail_unless_passed(const Measurement& result, DType dtype) {
  if (result.passed()) return;
  if (std::isfinite(result.error)) {
    throw WrongResult(fmt::format("the error against FP32 is {:.2e}, over the limit of {:.1e}",
                                  result.error, result.error_limit));
  }
  throw WrongResult(
      fmt::format("the result holds NaN or infinity{}",
                  dtype == DType::kFloat16 ? "; if fp16 overflowed, try --dtype bf16" : ""));
}

}  // namespace tilepipe::cli
