// The plain kernel of attention. Limited by f32 arithmetic; it uses no matrix units.
//
// Host defines: ROWS.

#include "attention_tiles.h"
#include "tile_product.h"

KERNEL(attention, THREADS, 1) { attend<TileSums<ROWS>>(p); }
