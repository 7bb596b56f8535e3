// The plain matrix product. A workgroup owns 64 × 64 results and a thread 4 × 4 of them; the operands pass through
// workgroup memory, DEPTH terms at a time. Limited by arithmetic.
//
// Imports: prelude, ops/gemm, ops/product
// Host: A_TERMS_ARE_NEAR, B_TERMS_ARE_NEAR, DEPTH, THREADS
// Host: p.a_column_stride, p.a_row_stride, p.b_column_stride, p.b_row_stride, p.k, p.m, p.n
// Host: a, b

const SIDE = 64u;
// A quad of padding keeps the threads that fill one column off each other's banks.
const PITCH = SIDE + 4u;
var<workgroup> a_tile: array<f32, DEPTH * PITCH>;
var<workgroup> b_tile: array<f32, DEPTH * PITCH>;

fn a_at(row: u32, term: u32) -> f32 { return get_a(0u, row * p.a_row_stride + term * p.a_column_stride); }
fn b_at(term: u32, column: u32) -> f32 { return get_b(0u, term * p.b_row_stride + column * p.b_column_stride); }

// The line and term that a thread copies in an iteration. Neighbouring threads read neighbouring memory.
fn spot_of(item: u32, terms_are_near: bool) -> vec2u {
    let i = item * THREADS + thread;
    return select(vec2(i % SIDE, i / SIDE), vec2(i / DEPTH, i % DEPTH), terms_are_near);
}

fn run(workgroup: u32) {
    let top = workgroup / div_ceil(p.n, SIDE) * SIDE;
    let left = workgroup % div_ceil(p.n, SIDE) * SIDE;
    let own = vec2(thread / 16u, thread % 16u) * 4u;
    var sums: array<vec4f, 4>;
    for (var first = 0u; first < p.k; first += DEPTH) {
        for (var item = 0u; item < 4u; item++) {
            let i = spot_of(item, A_TERMS_ARE_NEAR);
            let j = spot_of(item, B_TERMS_ARE_NEAR);
            var values = vec2f();
            if top + i.x < p.m && first + i.y < p.k { values.x = a_at(top + i.x, first + i.y); }
            if left + j.x < p.n && first + j.y < p.k { values.y = b_at(first + j.y, left + j.x); }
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
    for (var r = 0u; r < 4u; r++) {
        finish_quad(top + own.x + r, left + own.y, sums[r]);
    }
}
