// A team is TEAM neighbouring threads, a power of two. Its reductions have a fixed order and give every member
// the result. Every thread of the workgroup must take part in each.
//
// Imports: prelude
// Host: TEAM, THREADS
// Importer: fn team_reduce(own: vec3f, count: u32, takes_max: bool) -> vec3f

const TEAMS = THREADS / TEAM;

fn member() -> u32 { return thread % TEAM; }
fn team_number(workgroup: u32) -> u32 { return workgroup * TEAMS + thread / TEAM; }
fn combine(a: vec3f, b: vec3f, takes_max: bool) -> vec3f { return select(a + b, max(a, b), takes_max); }

// `team_reduce` is told how many components matter.
fn team_sum(own: f32) -> f32 { return team_reduce(vec3(own, 0.0, 0.0), 1u, false).x; }
fn team_max(own: f32) -> f32 { return team_reduce(vec3(own, 0.0, 0.0), 1u, true).x; }
fn team_sums(own: vec3f) -> vec3f { return team_reduce(own, 3u, false); }
