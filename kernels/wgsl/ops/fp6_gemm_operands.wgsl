fn a_at(row: u32, term: u32) -> f32 { return get_x(row, term); }

fn b_at(term: u32, column: u32) -> f32 {
    let runs = runs_of(column / 4u, term / 16u);
    let low = select(runs[0], runs[1], (term & 4u) != 0u);
    let high = select(runs[2], runs[3], (term & 4u) != 0u);
    let rows = select(low, high, (term & 8u) != 0u);
    return decode(rows[column % 4u] >> (term % 4u * 8u)).x * F16_CORRECTION;
}
