// Quantised experts that each meet few tokens. Many small blocks read the weights straight into
// registers, one launch for each layer. So no task has a fixed cost that another cannot hide.
#pragma once

#include "plan/ragged_schedule.hpp"

namespace tilepipe {

inline constexpr std::string_view kGemvName = "gemv";
inline constexpr int kGemvTokens = 16;  ///< In a full token tile.
inline constexpr int kGemvWarps = 4;
/// Weight rows, the gate's included.
inline constexpr int kGemvLaneRows = 4;
inline constexpr int kGemvWarpRows = 8 * kGemvLaneRows;

/// One layer for the sorted tokens.
struct ExpertGemv {
  Experts experts;
  int layer;
  Routing routing;
  ConstMatrix input;  ///< The first layer gathers its rows from it.
  Matrix out;
  int most_tiles;
  int splits;  ///< So many warps share out K.
};

std::int64_t most_gemv_tokens(const ExpertShape& shape);
/// Whether the kernel can read both layers in place, and is the quickest for that many tokens.
bool suits_gemv(const Experts& experts, const ExpertShape& shape);

/// For the sort alone.
ExpertSchedule gemv_schedule(const ExpertShape& shape, const Routing& routing);
int most_gemv_tiles(const ExpertShape& shape);
int gemv_splits(const ExpertShape& shape, int layer, int sms);

}  // namespace tilepipe
