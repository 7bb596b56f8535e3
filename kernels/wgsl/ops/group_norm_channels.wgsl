// A team sums dy·x̂ and dy over one channel of one sample, which is that sample's part of dweight and dbias.
// Spans count columns.
//
// Imports: team/span_reductions
// Host: TEAM, p.channels, p.first_row, p.group_channels, p.stage, dbias_parts, dweight_parts, dy, statistics, x

fn run(workgroup: u32) {
    let row = enter_span(team_number(workgroup));
    let group = min(row, x.rows - 1u) / p.group_channels;
    let mean = get_statistics(group, 0u);
    var sums = vec3f();
    let end = span_end(x.width, p.stage == 0u);
    // Iterations: div_ceil(p.span_len, TEAM * 4u)
    for (var column = span_start() + member() * 4u; column < end; column += TEAM * 4u) {
        let upstream = load_dy(row, column);
        sums += vec3(dot(upstream, fenced(load_x(row, column) - mean)), sum_of(upstream), 0.0);
    }
    sums = row_sums(row, 0u, sums);
    if row >= x.rows || member() > 0u || !speaks_for_row() { return; }
    let sample = (p.first_row + row) / p.channels;
    let channel = (p.first_row + row) % p.channels;
    set_dweight_parts(sample, channel, sums.x * get_statistics(group, 1u));
    set_dbias_parts(sample, channel, sums.y);
}
