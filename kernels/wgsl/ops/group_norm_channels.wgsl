// A team sums dy·x̂ and dy over one channel of one sample, which is that sample's part of dweight and dbias.

fn run(workgroup: u32) {
    let row = team_number(workgroup);
    let group = min(row, x.rows - 1u) / p.group_channels;
    let mean = get_statistics(group, 0u);
    var sums = vec3f();
    for (var column = member() * 4u; column < x.width; column += TEAM * 4u) {
        let upstream = load_dy(row, column);
        sums += vec3(dot(upstream, load_x(row, column) - mean), sum_of(upstream), 0.0);
    }
    sums = team_sums(sums);
    if row >= x.rows || member() > 0u { return; }
    let sample = (p.first_row + row) / p.channels;
    let channel = (p.first_row + row) % p.channels;
    set_dweight_parts(sample, channel, sums.x * get_statistics(group, 1u));
    set_dbias_parts(sample, channel, sums.y);
}
