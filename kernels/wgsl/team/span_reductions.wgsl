// Reductions over a whole row, for `spans.wgsl`. Each belongs to a stage. Where the row is cut, `own` counts in that
// stage alone, and the result holds from the next one on.
//
// Imports: spans, team/team
// Host: TEAM, p.spans, p.stage, span_parts

fn has_parts(row: u32) -> bool { return row < span_parts.rows / p.spans; }

fn row_reduce(row: u32, stage: u32, own: vec3f, count: u32, takes_max: bool) -> vec3f {
    var x = own;
    if IS_CUT && stage < p.stage && has_parts(row) {
        x = vec3(select(0.0, -F32_MAX, takes_max));
        for (var other = member(); other < p.spans; other += TEAM) {
            var part: vec3f;
            for (var i = 0u; i < 3u; i++) {
                part[i] = get_span_parts(part_of(row, other), 3u * stage + i);
            }
            x = combine(x, part, takes_max);
        }
    }
    x = team_reduce(x, count, takes_max);
    if IS_CUT && stage == p.stage && has_parts(row) && member() == 0u {
        for (var i = 0u; i < 3u; i++) {
            set_span_parts(part_of(row, span), 3u * stage + i, x[i]);
        }
    }
    return x;
}

fn row_sum(row: u32, stage: u32, own: f32) -> f32 { return row_reduce(row, stage, vec3(own, 0.0, 0.0), 1u, false).x; }
fn row_max(row: u32, stage: u32, own: f32) -> f32 { return row_reduce(row, stage, vec3(own, 0.0, 0.0), 1u, true).x; }
fn row_sums(row: u32, stage: u32, own: vec3f) -> vec3f { return row_reduce(row, stage, own, 3u, false); }

// `value` as it was in stage 0, for one that another span's team may overwrite.
fn as_at_first(row: u32, value: f32) -> f32 {
    if !IS_CUT || !has_parts(row) { return value; }
    if p.stage > 0u { return get_span_parts(part_of(row, span), 3u * LAST_STAGE); }
    if member() == 0u { set_span_parts(part_of(row, span), 3u * LAST_STAGE, value); }
    return value;
}
