#include "call_checker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/number_format.hpp"

namespace tilepipe::cli {
namespace {

using Bits = std::vector<std::uint16_t>;

/// What Buffer::fill(0xFF) leaves: NaN in both formats.
constexpr std::uint16_t kPoison = 0xFFFF;
constexpr double kReplayUs = 5e3;

BlockSpec one_period_of(BlockSpec spec) {
  spec.shape.tokens = kInputPeriod;
  return spec;
}

/// `rows` rows of the endless repetition of `period`, from `first_row` on, without padding.
Bits repeat_rows(const ConstMatrix& period, std::int64_t first_row, std::int64_t rows) {
  Bits bits;
  bits.reserve(rows * period.columns);
  for (std::int64_t row = first_row; row < first_row + rows; ++row) {
    const auto* begin =
        static_cast<const std::uint16_t*>(period.data) + row % kInputPeriod * period.row_stride;
    bits.insert(bits.end(), begin, begin + period.columns);
  }
  return bits;
}

/// "rows 128 to 255 and columns 0 to 63": the smallest box around the elements that are wrong.
std::string locate(std::int64_t rows, std::int64_t columns,
                   const std::function<bool(std::int64_t, std::int64_t)>& is_wrong) {
  std::int64_t count = 0;
  std::int64_t top = rows;
  std::int64_t bottom = 0;
  std::int64_t left = columns;
  std::int64_t right = 0;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      if (!is_wrong(row, column)) continue;
      ++count;
      top = std::min(top, row);
      bottom = row;
      left = std::min(left, column);
      right = std::max(right, column);
    }
  }
  if (count == 0) return "no element stands out";
  return fmt::format("{} elements in rows {} to {} and columns {} to {}", count, top, bottom, left,
                     right);
}

}  // namespace

/// Poisoned memory for each call's output, and for a guard row after it.
class CallChecker::Outputs {
 public:
  Outputs(Device device, std::span<const Window> windows, std::int64_t width)
      : windows_(windows), width_(width) {
    std::int64_t elements = 0;
    for (const Window& window : windows) {
      offsets_.push_back(elements);
      elements += (window.tokens + 1) * width;
    }
    memory_ = Buffer(device, elements * kElementBytes);
    poison();
  }

  void poison() { memory_.fill(0xFF); }

  void upload(std::size_t call, const Bits& bits) {
    memory_.upload(bits.data(), bits.size() * kElementBytes, offsets_[call] * kElementBytes);
  }

  /// With the guard row.
  [[nodiscard]] Bits download(std::size_t call) const {
    Bits bits((windows_[call].tokens + 1) * width_);
    memory_.download(bits.data(), bits.size() * kElementBytes, offsets_[call] * kElementBytes);
    return bits;
  }

  [[nodiscard]] Matrix matrix(std::size_t call) const {
    return {static_cast<std::uint16_t*>(memory_.data()) + offsets_[call], windows_[call].tokens,
            width_};
  }

  [[nodiscard]] std::span<const Window> windows() const { return windows_; }

 private:
  std::span<const Window> windows_;
  std::int64_t width_;
  std::vector<std::int64_t> offsets_;
  Buffer memory_;
};

CallChecker::CallChecker(Device device, const BlockSpec& spec)
    : device_(device),
      max_tokens_(spec.shape.tokens),
      data_(Device::cpu(), one_period_of(spec)),
      chain_(data_.chain(0, kInputPeriod)),
      expected_(reference(chain_)) {
  const std::int64_t column_bytes = (kInputPeriod + max_tokens_) * kElementBytes;
  x_ = Buffer(device, column_bytes * chain_.x.columns);
  if (chain_.residual) residual_ = Buffer(device, column_bytes * chain_.out.columns);
  upload_inputs(0);
}

double CallChecker::check_calls(const Subject& subject, std::span<const Window> windows) {
  const Outputs outputs(device_, windows, chain_.out.columns);
  for (std::size_t i = 0; i < windows.size(); ++i) subject(call_on(windows[i], outputs.matrix(i)));
  return judge(outputs);
}

double CallChecker::check_in_place(const Subject& subject, std::span<const Window> windows) {
  Outputs outputs(device_, windows, chain_.out.columns);
  for (std::size_t i = 0; i < windows.size(); ++i) {
    outputs.upload(i, repeat_rows(chain_.x, shift_ + windows[i].first_row, windows[i].tokens));
  }
  for (std::size_t i = 0; i < windows.size(); ++i) {
    ParallelCall call = call_on(windows[i], outputs.matrix(i));
    call.x = call.out;
    subject(call);
  }
  return judge(outputs);
}

double CallChecker::check_replays(const Subject& subject, std::span<const Window> windows,
                                  int rounds) {
  Outputs outputs(device_, windows, chain_.out.columns);
  const Recording replay =
      Timer(device_).record(static_cast<int>(windows.size()), [&](CUstream_st* stream, int i) {
        ParallelCall call = call_on(windows[i], outputs.matrix(i));
        call.stream = stream;
        subject(call);
      });
  double worst = judge(outputs);
  for (int round = 0; round < rounds; ++round) {
    upload_inputs(shift_ + 1);
    outputs.poison();
    // Only a single replay shows that the first one sees the new inputs.
    replay(round % 2 == 0 ? 0 : kReplayUs);
    worst = std::max(worst, judge(outputs));
  }
  return worst;
}

void CallChecker::upload_inputs(std::int64_t shift) {
  shift_ = shift;
  const std::int64_t rows = kInputPeriod + max_tokens_;
  x_.upload(repeat_rows(chain_.x, shift, rows).data(), x_.bytes());
  if (chain_.residual) {
    residual_.upload(repeat_rows(*chain_.residual, shift, rows).data(), residual_.bytes());
  }
}

ParallelCall CallChecker::call_on(const Window& window, const Matrix& out) const {
  const auto rows_in = [&window](const Buffer& buffer, std::int64_t width) {
    return ConstMatrix{static_cast<const std::uint16_t*>(buffer.data()) + window.first_row * width,
                       window.tokens, width};
  };
  ParallelCall call{.x = rows_in(x_, chain_.x.columns), .out = out};
  if (chain_.residual) call.residual = rows_in(residual_, out.columns);
  return call;
}

double CallChecker::judge(const Outputs& outputs) const {
  check();
  const std::span<const Window> windows = outputs.windows();
  const std::int64_t width = chain_.out.columns;
  std::vector<Bits> firsts(windows.size());
  double worst = 0;
  for (std::size_t call = 0; call < windows.size(); ++call) {
    const Window& window = windows[call];
    const std::size_t first = std::ranges::find(windows, window) - windows.begin();
    const Bits bits = outputs.download(call);
    if (first != call && bits == firsts[first]) continue;
    try {
      const std::span<const std::uint16_t> guard = std::span(bits).last(width);
      if (std::ranges::count(guard, kPoison) != width)
        throw WrongResult("it wrote past its output");
      worst = std::max(worst, error_of(std::span(bits).first(window.tokens * width), window));
      if (first != call) {
        const auto differs = [&](std::int64_t row, std::int64_t column) {
          return bits[row * width + column] != firsts[first][row * width + column];
        };
        throw WrongResult(fmt::format("its bits differ from those of call {} on the same input: {}",
                                      first, locate(window.tokens, width, differs)));
      }
    } catch (const WrongResult& wrong) {
      throw WrongResult(fmt::format("call {} of {}, with {} tokens: {}", call, windows.size(),
                                    window.tokens, wrong.what()));
    }
    firsts[call] = bits;
  }
  return worst;
}

double CallChecker::error_of(std::span<const std::uint16_t> result, const Window& window) const {
  const std::int64_t width = chain_.out.columns;
  std::vector<float> values(result.size());
  std::ranges::transform(result, values.begin(),
                         [this](std::uint16_t bits) { return to_float(chain_.dtype, bits); });
  std::vector<float> wanted(result.size());
  for (std::int64_t row = 0; row < window.tokens; ++row) {
    const std::int64_t source = (shift_ + window.first_row + row) % kInputPeriod;
    std::copy_n(expected_.begin() + source * width, width, wanted.begin() + row * width);
  }
  const double error = relative_error(values, wanted);
  const double limit = error_limit(shape_of(chain_));
  if (error < limit) return error;

  const auto is_far_off = [&](std::int64_t row, std::int64_t column) {
    const std::int64_t at = row * width + column;
    // A random block's values are near one.
    return !(std::abs(values[at] - wanted[at]) < 8 * limit * (1 + std::abs(wanted[at])));
  };
  throw WrongResult(fmt::format(
      "the relative error is {:.1e}, over the limit of {:.1e}: {}; {} were never written", error,
      limit, locate(window.tokens, width, is_far_off), std::ranges::count(result, kPoison)));
}

}  // namespace tilepipe::cli
