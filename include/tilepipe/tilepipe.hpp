// The whole host API.
#pragma once

#include "tilepipe/errors.hpp"
#include "tilepipe/operations.hpp"
#include "tilepipe/options.hpp"
#include "tilepipe/types.hpp"
