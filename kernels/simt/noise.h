// The hash of kernary's `rounding_noise`, and of `sample`.

#pragma once

#include "prelude.h"

constexpr u32 GOLDEN = 0x9e3779b9u;

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

DEVICE u32 extend_key(u32 key, u32 word) { return mix((key + GOLDEN) ^ word); }
