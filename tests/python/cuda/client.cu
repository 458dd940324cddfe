// Runs a block in a fresh process and checks it exactly.
//
//   client [captured] [crowded] [unpipelined] [cublaslt] [few]
//
// captured: the process's first call is inside a graph capture.
// crowded: other streams are busy, and a thread allocates and frees, from before the first call.
// few: it has so few tokens that the decode kernel takes it.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <tilepipe/tilepipe.hpp>
#include <vector>

#include "clock.cuh"

namespace {

constexpr int kHidden = 256;
constexpr int kCopies = 8;
constexpr int kIntermediate = kCopies * kHidden;
constexpr int kBusyStreams = 40;

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void* allocate(std::size_t bytes) {
  void* data = nullptr;
  require(cudaMalloc(&data, bytes));
  return data;
}

cudaStream_t make_stream() {
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

tilepipe::Matrix allocate_matrix(int rows, int columns) {
  return {allocate(sizeof(nv_bfloat16) * rows * columns), rows, columns};
}

void fill(const tilepipe::Matrix& matrix, const std::function<int(int, int)>& value_at,
          cudaStream_t stream) {
  std::vector<nv_bfloat16> values;
  for (int row = 0; row < matrix.rows; ++row) {
    for (int column = 0; column < matrix.columns; ++column)
      values.emplace_back(value_at(row, column));
  }
  require(cudaMemcpyAsync(matrix.data, values.data(), sizeof(nv_bfloat16) * values.size(),
                          cudaMemcpyHostToDevice, stream));
  require(cudaStreamSynchronize(stream));
}

/// `up` repeats x and `down` adds the copies, so each output needs tiles from all along K.
class Block {
 public:
  Block(const tilepipe::Options& options, int tokens)
      : execution_{.device = tilepipe::Device::cuda(), .stream = make_stream(), .options = options},
        tokens_(tokens) {
    const auto repeat = [](int row, int column) { return row % kHidden == column % kHidden; };
    fill(up_, repeat, stream());
    fill(down_, repeat, stream());
    const std::size_t bytes = tilepipe::workspace_size(arguments(), execution_);
    execution_.workspace = {allocate(bytes), bytes};
  }

  cudaStream_t stream() const { return execution_.stream; }
  void launch() const { tilepipe::mlp(arguments(), execution_); }

  void prepare(int round) const {
    fill(
        x_, [&](int row, int column) { return input(round, row, column); }, stream());
    require(cudaMemsetAsync(execution_.workspace.data, 0xFF, execution_.workspace.bytes, stream()));
  }

  void verify(int round) const {
    std::vector<nv_bfloat16> values(tokens_ * kHidden);
    require(cudaMemcpyAsync(values.data(), out_.data, sizeof(nv_bfloat16) * values.size(),
                            cudaMemcpyDeviceToHost, stream()));
    require(cudaStreamSynchronize(stream()));
    for (int i = 0; i < tokens_ * kHidden; ++i) {
      const int expected = kCopies * std::max(0, input(round, i / kHidden, i % kHidden));
      if (static_cast<float>(values[i]) != expected) throw std::runtime_error("a wrong result");
    }
  }

 private:
  static int input(int round, int row, int column) {
    return (round + 3 * row + 7 * column) % 31 - 8;
  }

  tilepipe::MlpArguments arguments() const {
    return {
        .x = x_, .up = up_, .down = down_, .activation = tilepipe::Activation::kRelu, .out = out_};
  }

  tilepipe::Execution execution_;
  int tokens_;
  tilepipe::Matrix x_ = allocate_matrix(tokens_, kHidden);
  tilepipe::Matrix up_ = allocate_matrix(kIntermediate, kHidden);
  tilepipe::Matrix down_ = allocate_matrix(kHidden, kIntermediate);
  tilepipe::Matrix out_ = allocate_matrix(tokens_, kHidden);
};

__global__ void busy_kernel() {
  sleep_for(100'000);
}

void run_plain(const Block& block) {
  for (int round = 0; round < 2; ++round) {
    block.prepare(round);
    block.launch();
    block.verify(round);
  }
}

void run_captured(const Block& block) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  require(cudaStreamBeginCapture(block.stream(), cudaStreamCaptureModeGlobal));
  block.launch();
  require(cudaStreamEndCapture(block.stream(), &graph));
  require(cudaGraphInstantiate(&replay, graph));
  for (int round = 0; round < 3; ++round) {
    block.prepare(round);
    require(cudaGraphLaunch(replay, block.stream()));
    block.verify(round);
  }
}

void run_crowded(const Block& block) {
  std::vector<cudaStream_t> streams(kBusyStreams);
  std::generate(streams.begin(), streams.end(), make_stream);
  const std::jthread allocator([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      void* data = nullptr;
      if (cudaMalloc(&data, 4 << 20) == cudaSuccess) cudaFree(data);
      // The driver's lock is not fair, and the main thread needs it too.
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  for (int round = 0; round < 3; ++round) {
    block.prepare(round);
    for (cudaStream_t stream : streams) busy_kernel<<<8, 128, 0, stream>>>();
    require(cudaGetLastError());
    block.launch();
    block.verify(round);
  }
}

}  // namespace

int main(int count, char** words) try {
  const auto given = [&](std::string_view word) {
    return std::find(words + 1, words + count, word) != words + count;
  };
  using enum tilepipe::Kernel;
  const bool is_few = given("few");
  const tilepipe::Kernel own = is_few ? kAuto : kHopper;
  const Block block(
      {.kernel = given("cublaslt") ? kCublasLt : own, .pipelined = !given("unpipelined")},
      is_few ? 9 : 200);
  (given("captured") ? run_captured : given("crowded") ? run_crowded : run_plain)(block);
  tilepipe::check();
  std::puts("the results are right");
  return 0;
} catch (const std::exception& error) {
  std::printf("failed: %s\n", error.what());
  return 1;
}
