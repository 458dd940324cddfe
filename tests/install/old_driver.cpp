// As much of a driver for CUDA 12.8 as the runtime looks at before it turns the driver down.

// NOLINTNEXTLINE(readability-identifier-naming): the driver's own name.
extern "C" int cuDriverGetVersion(int* version) {
  *version = 12080;
  return 0;
}
