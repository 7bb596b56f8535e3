// A team is TEAM neighbouring threads, a power of two. Its reductions have a fixed order and give every member
// the result. Every thread of the workgroup must take part in each.

const TEAMS = THREADS / TEAM;

fn member() -> u32 { return thread % TEAM; }
fn team_number(workgroup: u32) -> u32 { return workgroup * TEAMS + thread / TEAM; }
fn combine(a: f32, b: f32, takes_max: bool) -> f32 { return select(a + b, max(a, b), takes_max); }
