#include "backend/cpu/shared_memory.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "tilepipe/errors.hpp"

namespace tilepipe::cpu {
namespace {

[[noreturn]] void fail_to_share(int error, std::size_t bytes) {
  throw DeviceError(fmt::format("tilepipe: sharing {} bytes through /dev/shm: {}", bytes,
                                std::generic_category().message(error)));
}

std::shared_ptr<void> map_shared(const SharedName& name, int flags, std::size_t bytes) {
  const int descriptor = shm_open(name.data(), O_RDWR | flags, S_IRUSR | S_IWUSR);
  if (descriptor < 0) fail_to_share(errno, bytes);
  // Reserving the pages turns a full /dev/shm into an error here, rather than a signal in a call.
  int error = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes));
  void* data = MAP_FAILED;
  if (error == 0) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    error = errno;
  }
  close(descriptor);
  if (data == MAP_FAILED) fail_to_share(error, bytes);
  return {data, [bytes](void* mapping) { munmap(mapping, bytes); }};
}

}  // namespace

SharedMemory create_shared_memory(std::size_t bytes) {
  std::random_device entropy;
  SharedName text{};
  fmt::format_to(text.data(), "/tilepipe-{}-{:08x}{:08x}", getpid(), entropy(), entropy());
  const std::shared_ptr<const SharedName> name(new SharedName(text), [](const SharedName* unused) {
    shm_unlink(unused->data());
    delete unused;
  });
  return {map_shared(*name, O_CREAT | O_EXCL, bytes), name};
}

std::shared_ptr<void> open_shared_memory(const SharedName& name, std::size_t bytes) {
  return map_shared(name, 0, bytes);
}

}  // namespace tilepipe::cpu
