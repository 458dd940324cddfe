// What a user is told on a machine with an old driver and no cuBLASLt. This program's dlopen stands
// in for the system's, so the library and the real CUDA runtime in it see such a machine.
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <string_view>

#include "backend/cuda/cublaslt_library.hpp"
#include "backend/gpus.hpp"
#include "tilepipe/errors.hpp"

extern "C" void* dlopen(const char* file, int mode) noexcept {
  const std::string_view name = file != nullptr ? file : "";
  if (name.ends_with("libcuda.so.1")) file = OLD_DRIVER;
  if (name.find("libcublasLt") != std::string_view::npos) file = "libcublasLt.so.absent";
  return reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"))(file, mode);
}

namespace tilepipe {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Requirements, AnOldDriverIsNamedWithTheOneToInstall) {
  EXPECT_EQ(gpu::count(), 0);
  EXPECT_THAT([] { gpu::properties(0); },
              ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("supports CUDA 12.8"),
                                                   HasSubstr("needs CUDA 13"),
                                                   HasSubstr("driver 580 or later"))));
}

TEST(Requirements, AMissingCublasLtIsNamedWithThePackageToInstall) {
  EXPECT_THAT([] { gpu::cublaslt(); },
              ThrowsMessage<DeviceError>(AllOf(HasSubstr("needs libcublasLt.so.13"),
                                               HasSubstr("pip install 'nvidia-cublas==13.*'"))));
}

}  // namespace
}  // namespace tilepipe
