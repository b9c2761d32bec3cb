// Stands in for CUDA's header of the same name.
#pragma once

#include "half.h"

using __half = emulation::Half<5, 10>;
