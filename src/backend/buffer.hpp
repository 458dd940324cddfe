// Memory on the CPU or a GPU, for tools that own their tensors. No CUDA types appear here.
#pragma once

#include <cstddef>
#include <memory>

#include "tilepipe/types.hpp"

namespace tilepipe {

/// Uninitialised memory, aligned to 256 bytes. Its methods wait for the device and block.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Device device, std::size_t bytes);

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  void fill(unsigned char byte);
  void upload(const void* source, std::size_t bytes, std::size_t offset = 0);
  void download(void* target, std::size_t bytes, std::size_t offset = 0) const;

 private:
  Device device_;
  std::size_t bytes_ = 0;
  std::shared_ptr<void> data_;
};

}  // namespace tilepipe
