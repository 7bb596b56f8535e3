// The plain grouped FP6 product.
//
// Host defines: THREADS, TOKENS.

#include "fp6_groups.h"
#include "fp6_plain.h"

// What the entry point takes.
#define Params grouped::Params

KERNEL(fp6_grouped, THREADS, 1) {
    await_earlier_kernels();
    grouped::with_own_piece<TOKENS, TILE_ROWS>(p, [](const grouped::Piece& piece) {
        multiply_plainly(piece.product, piece.first_token, piece.first_row / TILE_ROWS,
                         [&](int token) { return piece.for_token(token); });
    });
    check_ends(p.fault, p.ends, p.groups, p.rows);
}
