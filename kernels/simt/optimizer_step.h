// What a step works out once for each count of steps, from values that live on the device.

#pragma once

#include "prelude.h"

struct Step {
    f32 grad_factor, lr, m_factor, v_factor;
    u32 skip, noise_key;
};

// The hash of kernary's `rounding_noise`.
constexpr u32 GOLDEN = 0x9e3779b9u;

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE u32 extend_key(u32 key, u32 word) { return mix((key + GOLDEN) ^ word); }
