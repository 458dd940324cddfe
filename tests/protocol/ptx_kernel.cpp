#include "ptx_kernel.hpp"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <stdexcept>

namespace tilepipe::protocol {
namespace {

/// The kernel's body, without comments and line directives.
std::string body_of(std::string_view ptx, std::string_view name) {
  std::istringstream lines{std::string(ptx)};
  std::string line;
  const auto is_header = [&] {
    return line.find(".entry") != std::string::npos && line.find(name) != std::string::npos;
  };
  while (std::getline(lines, line) && !is_header()) continue;
  while (std::getline(lines, line) && line != "{") continue;
  if (!lines) throw std::runtime_error("the PTX has no kernel " + std::string(name));

  std::string body;
  for (std::ptrdiff_t depth = 1; depth > 0 && std::getline(lines, line);) {
    line = line.substr(0, line.find("//"));
    depth += std::ranges::count(line, '{') - std::ranges::count(line, '}');
    if (!line.starts_with("\t.loc\t")) body += line + ' ';
  }
  return body;
}

/// Braces only group, and commas only separate, so both count as spaces.
std::vector<std::string> words_of(std::string statement) {
  std::ranges::replace_if(
      statement, [](char c) { return c == '{' || c == '}' || c == ','; }, ' ');
  std::istringstream stream(statement);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

}  // namespace

std::string read_ptx(const char* path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

PtxKernel::PtxKernel(std::string_view ptx, std::string_view name) {
  std::map<std::string, std::size_t> labels;
  std::vector<std::vector<std::string>> statements;
  std::istringstream body(body_of(ptx, name));
  for (std::string statement; std::getline(body, statement, ';');) {
    std::vector<std::string> words = words_of(statement);
    Instruction instruction;
    for (; !words.empty() && (words[0].ends_with(':') || words[0][0] == '@');
         words.erase(words.begin())) {
      if (words[0][0] == '@') {
        instruction.is_predicated = true;
      } else if (!labels.emplace(words[0].substr(0, words[0].size() - 1), statements.size())
                      .second) {
        throw std::runtime_error("the PTX has two labels " + words[0]);
      }
    }
    if (words.empty()) words = {"ret"};  // The end of the body.
    for (const std::string& word : words) instruction.text += word + ' ';
    instructions_.push_back(instruction);
    statements.push_back(words);
  }

  for (std::size_t i = 0; i < statements.size(); ++i) {
    const std::string& opcode = statements[i].front();
    std::vector<std::string> targets;
    if (opcode == "bra" || opcode == "bra.uni") targets = {statements[i].back()};
    if (opcode.starts_with("brx.idx")) {
      const std::vector<std::string>& table = statements[labels.at(statements[i].back())];
      targets.assign(table.begin() + 1, table.end());
    }
    Instruction& instruction = instructions_[i];
    for (const std::string& target : targets) instruction.successors.push_back(labels.at(target));
    const bool leaves = !targets.empty() || opcode == "ret" || opcode == "exit";
    if ((!leaves || instruction.is_predicated) && i + 1 < statements.size()) {
      instruction.successors.push_back(i + 1);
    }
  }
}

bool PtxKernel::has(std::string_view instruction) const {
  return std::ranges::any_of(
      instructions_, [&](const Instruction& each) { return each.text.starts_with(instruction); });
}

bool PtxKernel::has_path(std::string_view from, std::string_view to,
                         std::string_view avoided) const {
  std::vector<std::size_t> pending;
  const auto follow = [&pending](const Instruction& instruction) {
    pending.insert(pending.end(), instruction.successors.begin(), instruction.successors.end());
  };
  for (const Instruction& instruction : instructions_) {
    if (instruction.text.starts_with(from)) follow(instruction);
  }
  std::vector<bool> visited(instructions_.size());
  while (!pending.empty()) {
    const std::size_t index = pending.back();
    pending.pop_back();
    if (visited[index]) continue;
    visited[index] = true;
    const Instruction& instruction = instructions_[index];
    if (instruction.text.starts_with(to)) return true;
    if (avoided.empty() || instruction.is_predicated || !instruction.text.starts_with(avoided)) {
      follow(instruction);
    }
  }
  return false;
}

}  // namespace tilepipe::protocol
