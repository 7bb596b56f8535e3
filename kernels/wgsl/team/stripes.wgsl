// A team takes a row in stripes, and each member HELD quads of a stripe. A member fetches all of its quads before it
// unpacks any, since a driver moves no instruction across the branch around a load. To spare that branch, a stripe
// past the last row may read as that row: 73 µs against 95 for `layer_norm.fwd 8192x8192` on an H200.
//
// Imports: tensor, team/team
// Host: FULL, HELD, PAIRED, TEAM

const STRIPE = TEAM * HELD * 4u;
const PAIRS = HELD / 2u;
// A member's quads as they lie in memory.
alias Held = array<vec4u, HELD>;

// Whether a stripe has the quad at `column`. With FULL, rows end where a stripe does.
fn has_quad(tensor: Tensor, column: u32) -> bool { return FULL || column < tensor.width; }

// With PAIRED, quads are neighbours two by two.
fn column_of(first: u32, k: u32) -> u32 {
    const RUN = select(1u, 2u, PAIRED);
    return first + ((k / RUN * TEAM + member()) * RUN + k % RUN) * 4u;
}

fn are_whole_quads(tensor: Tensor, row: u32, first: u32) -> bool {
    return is_whole_quad(tensor, row, column_of(first, 0u)) && column_of(first, HELD - 1u) + 4u <= tensor.width;
}
