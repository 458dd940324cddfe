// The file format of the tuning cache.
#pragma once

#include <string>
#include <string_view>

#include "runtime/tuning_cache.hpp"

namespace tilepipe {

/// "v<format version>-<hash of the GPU and the problem>.json". Libraries with different formats
/// never write to the same file.
std::string file_name(const CacheEntry& entry);

std::string to_text(const CacheEntry& entry);

/// Throws InvalidArgument, whose text follows the file's name, unless this is a whole entry of this
/// format version whose winner suits its shape.
CacheEntry parse_entry(std::string_view text);

}  // namespace tilepipe
