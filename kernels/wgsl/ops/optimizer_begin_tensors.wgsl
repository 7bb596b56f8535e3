// Here a segment is the two words of a tensor's count.
//
// Imports: list, ops/optimizer_begin

fn run(workgroup: u32) { begin(1u + enter_chunk(workgroup).tensor); }
