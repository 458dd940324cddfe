#include "parallel/ranks.hpp"

#include <array>

#include "core/refuse.hpp"
#include "plan/links.hpp"

namespace tilepipe {

struct Ranks::Message {
  Status status;
  std::uint32_t size;
  std::array<char, kMessageBytes> text;
};

Ranks::Ranks(std::string_view operation, const std::optional<Group>& group)
    : operation_(operation), group_(group) {
  if (!group) return;
  if (group->size < 1 || group->size > kMaxDevices || group->rank < 0 ||
      group->rank >= group->size) {
    refuse(operation, "this is rank {} of {}, but a group has 1 to {} ranks, counted from 0",
           group->rank, group->size, kMaxDevices);
  }
  if (!group->all_gather) refuse(operation, "the group has no all_gather, but needs one");
}

void Ranks::together(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    const bool is_refusal = dynamic_cast<const InvalidArgument*>(&error) != nullptr;
    if (!has_ended_) exchange(is_refusal ? Status::kRefused : Status::kFailed, error.what());
    throw;
  }
  gather_text({});
}

std::vector<std::string> Ranks::gather_text(std::string_view mine) {
  std::vector<std::string> texts;
  for (const Message& message : exchange(Status::kFine, mine)) {
    std::string text(message.text.data(), std::min<std::size_t>(message.size, kMessageBytes));
    has_ended_ = message.status != Status::kFine;
    if (message.status == Status::kRefused) {
      refuse(operation_, "rank {} refused its arguments: {}", texts.size(), text);
    }
    if (has_ended_) {
      throw DeviceError(
          fmt::format("tilepipe.{}: rank {} failed: {}", operation_, texts.size(), text));
    }
    texts.push_back(std::move(text));
  }
  return texts;
}

std::string Ranks::attempt(const std::function<void()>& work) {
  std::string failure;
  try {
    work();
  } catch (const OutOfMemoryError&) {
    throw;  // It says nothing about what was tried.
  } catch (const DeviceError& error) {
    if (has_ended_) throw;
    failure = error.what();
  }
  for (const std::string& each : gather_text(failure)) {
    if (!each.empty()) return each;
  }
  return {};
}

std::vector<Ranks::Message> Ranks::exchange(Status status, std::string_view text) {
  Message mine{status, 0, {}};
  mine.size = static_cast<std::uint32_t>(text.copy(mine.text.data(), kMessageBytes));
  if (!group_) return {mine};
  std::vector<Message> all(group_->size);
  has_ended_ = true;  // It stays so if the exchange itself throws.
  group_->all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  has_ended_ = false;
  return all;
}

}  // namespace tilepipe
