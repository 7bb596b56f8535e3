// Casts matrices to FP8 as they are.

#include "fp8_tiles.h"

DEVICE void produce(const f32 (&in)[1], f32 (&out)[1]) { out[0] = in[0]; }
