// The plain matrix product. A workgroup owns 64 × 64 results and a thread 4 × 4 of them; the operands pass through
// workgroup memory, DEPTH terms at a time. Limited by arithmetic.
//
// Imports: prelude
// Host: A_TERMS_ARE_NEAR, B_TERMS_ARE_NEAR, DEPTH, THREADS, p.k, p.n
// Importer: fn a_at(row: u32, term: u32) -> f32
// Importer: fn b_at(term: u32, column: u32) -> f32

const SIDE = 64u;
// A quad of padding keeps the threads that fill one column off each other's banks.
const PITCH = SIDE + 4u;
var<workgroup> a_tile: array<f32, DEPTH * PITCH>;
var<workgroup> b_tile: array<f32, DEPTH * PITCH>;

// The line and term that a thread copies in an iteration. Neighbouring threads read neighbouring memory.
fn spot_of(item: u32, terms_are_near: bool) -> vec2u {
    let i = item * THREADS + thread;
    return select(vec2(i % SIDE, i / SIDE), vec2(i / DEPTH, i % DEPTH), terms_are_near);
}

// The row and column in the tile of the thread's first result.
fn own_corner() -> vec2u { return vec2(thread / 16u, thread % 16u) * 4u; }

// The thread's rows of the tile at `top` and `left`, over `terms`, which are at most `p.k`. Rows end at `bottom`.
fn multiply_tile(top: u32, bottom: u32, left: u32, terms: u32) -> array<vec4f, 4> {
    let own = own_corner();
    var sums: array<vec4f, 4>;
    // Iterations: div_ceil(p.k, DEPTH)
    for (var first = 0u; first < min(terms, p.k); first += DEPTH) {
        for (var item = 0u; item < 4u; item++) {
            let i = spot_of(item, A_TERMS_ARE_NEAR);
            let j = spot_of(item, B_TERMS_ARE_NEAR);
            var values = vec2f();
            if top + i.x < bottom && first + i.y < terms { values.x = a_at(top + i.x, first + i.y); }
            if left + j.x < p.n && first + j.y < terms { values.y = b_at(first + j.y, left + j.x); }
            a_tile[i.y * PITCH + i.x] = values.x;
            b_tile[j.y * PITCH + j.x] = values.y;
        }
        workgroupBarrier();
        for (var term = 0u; term < DEPTH; term++) {
            let i = term * PITCH + own.x;
            let j = term * PITCH + own.y;
            let across = vec4(b_tile[j], b_tile[j + 1u], b_tile[j + 2u], b_tile[j + 3u]);
            for (var r = 0u; r < 4u; r++) {
                sums[r] += a_tile[i + r] * across;
            }
        }
        workgroupBarrier();
    }
    return sums;
}
