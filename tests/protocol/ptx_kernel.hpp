// One kernel's PTX as a control-flow graph.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tilepipe::protocol {

/// `from` leads to `to`, but only by way of `via`.
struct Rule {
  std::string_view name;
  std::string_view from;
  std::string_view via;
  std::string_view to;
};

std::string read_ptx(const char* path);

/// An instruction is named by the start of its text, without the predicate and with single spaces.
class PtxKernel {
 public:
  /// Takes the first kernel whose mangled name contains `name`. Throws if there is none.
  PtxKernel(std::string_view ptx, std::string_view name);

  [[nodiscard]] bool has(std::string_view instruction) const;

  /// Whether some path leads from a `from` to a `to` without executing an `avoided`. Every branch
  /// may go either way, and a predicated `avoided` may be skipped.
  [[nodiscard]] bool has_path(std::string_view from, std::string_view to,
                              std::string_view avoided = {}) const;

  [[nodiscard]] bool keeps(const Rule& rule) const {
    return has_path(rule.from, rule.to) && !has_path(rule.from, rule.to, rule.via);
  }

 private:
  struct Instruction {
    std::string text;
    bool is_predicated = false;
    std::vector<std::size_t> successors = {};
  };

  std::vector<Instruction> instructions_;
};

}  // namespace tilepipe::protocol
