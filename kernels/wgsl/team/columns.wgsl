// For sums down columns: a workgroup owns ACROSS neighbouring quads, and SHARES threads share the rows of each.

const SHARES = THREADS / ACROSS;
var<workgroup> shares: array<vec4f, THREADS>;

fn own_column(strip: u32) -> u32 { return (strip * ACROSS + thread % ACROSS) * 4u; }
fn own_share() -> u32 { return thread / ACROSS; }

// The result is for share 0 alone.
fn sum_shares(own: vec4f) -> vec4f {
    if SHARES == 1u { return own; }
    workgroupBarrier();
    shares[thread] = own;
    workgroupBarrier();
    var sum = own;
    if own_share() == 0u {
        for (var share = 1u; share < SHARES; share++) { sum += shares[share * ACROSS + thread]; }
    }
    return sum;
}
