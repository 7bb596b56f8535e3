// What the generated `run` of a formula calls. A dispatch has a tile of `p.rows` by `p.width`, and a team has one span
// of a row: a stripe, or the whole row. Limited by memory bandwidth.
//
// Imports: math, format/bf16, format/f16, team/columns, team/stripes
// Host: FULL, p.first_column, p.width

fn are_inside(column: u32) -> vec4<bool> { return vec4(FULL) | in_row(column, p.width); }
fn nearest_column(column: u32, lane: u32) -> u32 { return min(column + lane, p.width - 1u); }
fn last_stripe(lead: u32) -> u32 { return (p.width + lead - 1u) / STRIPE * STRIPE; }

fn with_sum(sum: f32, terms: vec4f, column: u32) -> f32 {
    return sum + sum_of(select(ZEROS, terms, are_inside(column)));
}

fn with_max(top: f32, terms: vec4f, column: u32) -> f32 {
    return max(top, max_of(select(vec4(top), terms, are_inside(column))));
}

// Which lane of a quad in the tile is the column that `label` numbers in the whole row.
fn is_label(column: u32, label: vec2u) -> vec4<bool> {
    let high = label.y - p.first_column.y - u32(label.x < p.first_column.x);
    return vec4(high == 0u) & (column + LANES == vec4(label.x - p.first_column.x));
}

fn column_numbers(column: u32) -> vec4f { return vec4f(p.first_column.x + column + LANES); }
