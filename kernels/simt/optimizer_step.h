// What a step works out once for each count of steps, from values that live on the device.

#pragma once

#include "noise.h"

struct Step {
    f32 grad_factor, lr, m_factor, v_factor;
    u32 skip, noise_key;
};
