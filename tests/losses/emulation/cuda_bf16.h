// Stands in for CUDA's header of the same name.
#pragma once

#include "half.h"

using __nv_bfloat16 = emulation::Half<8, 7>;
