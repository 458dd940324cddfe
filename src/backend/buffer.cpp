#include "backend/buffer.hpp"

#include <cstring>
#include <new>

#include "backend/cuda/allocation.hpp"

namespace tilepipe {
namespace {

void copy_bytes(Device device, void* target, const void* source, std::size_t bytes) {
  if (bytes == 0) return;
  if (!device.is_cpu()) return gpu::copy_and_wait(device.gpu, target, source, bytes);
  std::memcpy(target, source, bytes);
}

std::shared_ptr<void> allocate_on_host(std::size_t bytes) {
  static constexpr std::align_val_t kAlignment{256};
  return {::operator new(bytes, kAlignment),
          [](void* data) { ::operator delete(data, kAlignment); }};
}

}  // namespace

Buffer::Buffer(Device device, std::size_t bytes)
    : device_(device),
      bytes_(bytes),
      data_(device.is_cpu() ? allocate_on_host(bytes) : gpu::allocate(device.gpu, bytes)) {}

void Buffer::fill(unsigned char byte) {
  if (bytes_ == 0) return;
  if (!device_.is_cpu()) return gpu::fill_and_wait(device_.gpu, data(), byte, bytes_);
  std::memset(data(), byte, bytes_);
}

void Buffer::upload(const void* source, std::size_t bytes, std::size_t offset) {
  copy_bytes(device_, static_cast<char*>(data()) + offset, source, bytes);
}

void Buffer::download(void* target, std::size_t bytes, std::size_t offset) const {
  copy_bytes(device_, target, static_cast<const char*>(data()) + offset, bytes);
}

}  // namespace tilepipe
