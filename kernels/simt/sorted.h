// What `radix_sort.cu` gives: a position, and the index there or the number of entries if that is bad.

#pragma once

#include "prelude.h"

struct Sorted {
    u32 key, position;
};

// The key of what lies outside.
constexpr u32 NONE = ~0u;
