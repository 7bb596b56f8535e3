// A product of f16 by cooperative matrices, with sums in f32. A workgroup owns 128 × 128 results, and each of its eight
// subgroups 32 × 64 of them. The operands pass through workgroup memory 32 terms at a time, and those of the next step
// are fetched while one is multiplied. Limited by workgroup memory.
//
// Imports: prelude
// Host: A_TERMS_ARE_NEAR, B_TERMS_ARE_NEAR, THREADS, p.k, p.n
// Importer: fn fetch_operands(top: u32, left: u32, first: u32) -> Fetched
// Importer: fn stage_operands(fetched: Fetched, stage: u32)
// Importer: fn finish_results(row: u32, column: u32, sums: vec4f)

const SIDE = 128u;
const DEPTH = 32u;
// In quads. Two of padding keep the rows of a matrix off each other's banks.
const NEAR_PITCH = DEPTH / 4u + 2u;
const FAR_PITCH = SIDE / 4u + 2u;
const STAGE_QUADS = SIDE * NEAR_PITCH;
var<workgroup> a_tiles: array<vec4<f16>, 2u * STAGE_QUADS>;
var<workgroup> b_tiles: array<vec4<f16>, 2u * STAGE_QUADS>;
var<workgroup> results: array<vec4f, 2u * THREADS>;

alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;

// A thread's share of one step.
struct Fetched {
    a: array<vec4u, 4>,
    b: array<vec4u, 4>,
}

// The line and term at which one of a thread's four quads starts. Neighbouring threads read neighbouring memory.
fn spot_of(item: u32, terms_are_near: bool) -> vec2u {
    let i = item * THREADS + thread;
    if terms_are_near { return vec2(i / (DEPTH / 4u), i % (DEPTH / 4u) * 4u); }
    return vec2(i % (SIDE / 4u) * 4u, i / (SIDE / 4u));
}

fn place_of(stage: u32, spot: vec2u, terms_are_near: bool) -> u32 {
    return stage * STAGE_QUADS +
        select(spot.y * FAR_PITCH + spot.x / 4u, spot.x * NEAR_PITCH + spot.y / 4u, terms_are_near);
}

fn as_halves(words: vec4u) -> vec4<f16> { return bitcast<vec4<f16>>(words.xy); }

fn left_at(stage: u32, spot: vec2u) -> Left {
    let at = place_of(stage, spot, A_TERMS_ARE_NEAR);
    if A_TERMS_ARE_NEAR { return coopLoadT<Left>(&a_tiles[at], NEAR_PITCH); }
    return coopLoad<Left>(&a_tiles[at], FAR_PITCH);
}

fn right_at(stage: u32, spot: vec2u) -> Right {
    let at = place_of(stage, spot, B_TERMS_ARE_NEAR);
    if B_TERMS_ARE_NEAR { return coopLoad<Right>(&b_tiles[at], NEAR_PITCH); }
    return coopLoadT<Right>(&b_tiles[at], FAR_PITCH);
}

fn run(workgroup: u32) {
    let top = workgroup / div_ceil(p.n, SIDE) * SIDE;
    let left = workgroup % div_ceil(p.n, SIDE) * SIDE;
    let subgroup = thread / 32u;
    let own = vec2(subgroup / 2u * 32u, subgroup % 2u * 64u);
    var sums: array<Sums, 8>;
    stage_operands(fetch_operands(top, left, 0u), 0u);
    // Iterations: div_ceil(p.k, 32u)
    for (var first = 0u; first < p.k; first += DEPTH) {
        let stage = first / DEPTH % 2u;
        let next = fetch_operands(top, left, first + DEPTH);
        workgroupBarrier();
        for (var half = 0u; half < 2u; half++) {
            let upper = left_at(stage, vec2(own.x, 16u * half));
            let lower = left_at(stage, vec2(own.x + 16u, 16u * half));
            for (var j = 0u; j < 4u; j++) {
                let right = right_at(stage, vec2(own.y + 16u * j, 16u * half));
                sums[j] = coopMultiplyAdd(upper, right, sums[j]);
                sums[4u + j] = coopMultiplyAdd(lower, right, sums[4u + j]);
            }
        }
        stage_operands(next, 1u - stage);
    }
    for (var i = 0u; i < 8u; i++) {
        coopStoreT(sums[i], &results[64u * subgroup], 4u);
        workgroupBarrier();
        for (var half = 0u; half < 2u; half++) {
            let quad = 32u * half + thread % 32u;
            let at = own + vec2(i / 4u * 16u + quad / 4u, i % 4u * 16u + quad % 4u * 4u);
            finish_results(top + at.x, left + at.y, results[64u * subgroup + quad]);
        }
        workgroupBarrier();
    }
}
