// The whole host API.
#pragma once

#include "tilepipe/devices.hpp"
#include "tilepipe/errors.hpp"
#include "tilepipe/experts.hpp"
#include "tilepipe/layer.hpp"
#include "tilepipe/operations.hpp"
#include "tilepipe/options.hpp"
#include "tilepipe/parallel.hpp"
#include "tilepipe/pipeline.hpp"
#include "tilepipe/quantize.hpp"
#include "tilepipe/tune.hpp"
#include "tilepipe/types.hpp"
