// A team takes a row in stripes, and each member HELD quads of a stripe. A member fetches all of its quads before it
// unpacks any, since a driver moves no instruction across the branch around a load. To spare that branch, a stripe
// past the last row may read as that row: 73 µs against 95 for `layer_norm.fwd 8192x8192` on an H200.

const STRIPE = TEAM * HELD * 4u;
// A member's quads as they lie in memory.
alias Held = array<vec4u, HELD>;

// With FULL, rows end where a stripe does. With PAIRED, quads are neighbours two by two.
fn column_of(first: u32, k: u32) -> u32 {
    const RUN = select(1u, 2u, PAIRED);
    return first + ((k / RUN * TEAM + member()) * RUN + k % RUN) * 4u;
}
