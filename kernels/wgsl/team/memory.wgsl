// Reductions as a tree in workgroup memory, for adapters without subgroups.

var<workgroup> mail: array<vec3f, THREADS>;

fn team_reduce(own: vec3f, takes_max: bool) -> vec3f {
    workgroupBarrier();
    mail[thread] = own;
    workgroupBarrier();
    for (var gap = TEAM / 2u; gap > 0u; gap /= 2u) {
        if member() < gap {
            let a = mail[thread];
            let b = mail[thread + gap];
            mail[thread] = vec3(combine(a.x, b.x, takes_max), a.yz + b.yz);
        }
        workgroupBarrier();
    }
    return mail[thread - member()];
}

fn team_sum(own: f32) -> f32 { return team_reduce(vec3(own, 0.0, 0.0), false).x; }
fn team_max(own: f32) -> f32 { return team_reduce(vec3(own, 0.0, 0.0), true).x; }
fn team_sums(own: vec3f) -> vec3f { return team_reduce(own, false); }
