// What every study works with: the GPU, timing, counters, checks and tables.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

#include "measure/timing.hpp"
#include "studies.hpp"
#include "tilepipe/operations.hpp"

namespace tilepipe::studies {

inline constexpr int kWarpSize = 32;

/// Caches move memory in sectors. ncu counts those that loads ask of L1, and that L1 asks of L2.
inline constexpr int kSectorBytes = 32;
inline constexpr const char* kLoadedSectors = "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum";
inline constexpr const char* kL2ReadSectors = "lts__t_sectors_srcunit_tex_op_read.sum";

/// Submits some work to the stream.
using Launch = std::function<void(cudaStream_t)>;

class Lab {
 public:
  explicit Lab(const Settings& wanted);

  const Settings& settings;
  const cudaDeviceProp gpu;
  Findings findings;

  /// Runs the work once and waits for it. Returns its microseconds, with the cost of launching.
  double run(const Launch& launch) const;
  /// The median microseconds of each, timed in turns as `tilepipe bench` does. Work that takes tens
  /// of milliseconds gets the better of two runs.
  [[nodiscard]] std::vector<double> compare_us(const std::vector<Launch>& launches) const;
  [[nodiscard]] double time_us(const Launch& launch) const { return compare_us({launch}).front(); }

  /// Each launch's metrics, or nothing if ncu cannot read them: then `what` is listed as missing.
  /// ncu runs the study again up to this call, so a study makes it once, and before it times.
  std::vector<std::vector<double>> count(const char* what, const std::vector<std::string>& metrics,
                                         const std::vector<Launch>& launches);

  void check(std::string subject, double error, double limit = 0);
  Table& table(const char* key, std::string title, std::vector<Column> columns);

  /// Asks for the library's own kernel, whatever has been tuned.
  [[nodiscard]] Execution execution() const;
  /// How many blocks of a kernel one SM holds.
  [[nodiscard]] static int resident_blocks(const void* kernel, int threads);

 private:
  Timer timer_;
};

/// The microseconds that the host takes for it.
double wall_us(const std::function<void()>& work);

inline double tflops(double flops, double time_us) {
  return flops / time_us / 1e6;
}
inline double gb_per_s(double bytes, double time_us) {
  return bytes / time_us / 1e3;
}

/// Launches kGroupEndKernel.
void mark_end_of_group();

void study_threads(Lab& lab);
void study_memory(Lab& lab);
void study_warps(Lab& lab);
void study_window(Lab& lab);
void study_ladder(Lab& lab);
void study_fusion(Lab& lab);
void study_link(Lab& lab);
void study_machine(Lab& lab);

}  // namespace tilepipe::studies
