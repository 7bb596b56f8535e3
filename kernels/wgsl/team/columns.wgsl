// For reductions down columns: a workgroup owns ACROSS neighbouring quads, and SHARES threads share the rows of each.
//
// Imports: prelude
// Host: ACROSS, THREADS

const SHARES = THREADS / ACROSS;
var<workgroup> shares: array<vec4f, THREADS>;

fn own_column(strip: u32) -> u32 { return (strip * ACROSS + thread % ACROSS) * 4u; }
fn own_share() -> u32 { return thread / ACROSS; }

fn combine_quads(a: vec4f, b: vec4f, takes_max: bool) -> vec4f { return select(a + b, max(a, b), takes_max); }

// The result is for share 0 alone.
fn reduce_shares(own: vec4f, takes_max: bool) -> vec4f {
    if SHARES == 1u { return own; }
    workgroupBarrier();
    shares[thread] = own;
    workgroupBarrier();
    var result = own;
    if own_share() == 0u {
        for (var share = 1u; share < SHARES; share++) {
            result = combine_quads(result, shares[share * ACROSS + thread], takes_max);
        }
    }
    return result;
}
