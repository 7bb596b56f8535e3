// For lists of tensors. The parameters hold a table of segments, each a run of one tensor, and a workgroup takes
// one chunk of one segment.
//
// Imports: prelude
// Host: CHUNK, p.segment_count, p.segments, view_segment

struct Chunk {
    // The tensor's position in the list.
    tensor: u32,
    // The chunk's position among all those of the list.
    number: u32,
    // Where it starts in the segment, and where that starts in the tensor.
    column: u32,
    segment_start: u32,
    segment_len: u32,
}

// Points the listed tensors at the workgroup's segment.
fn enter_chunk(workgroup: u32) -> Chunk {
    var low = 0u;
    var high = p.segment_count;
    // Iterations: 32
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if p.segments[middle].first_workgroup <= workgroup { low = middle; } else { high = middle; }
    }
    let segment = p.segments[low];
    view_segment(segment);
    let chunk = workgroup - segment.first_workgroup;
    return Chunk(segment.tensor, segment.first_chunk + chunk, chunk * CHUNK, segment.start, segment.len);
}

// The end of the workgroup's columns. A thread takes every THREADS-th quad.
fn end_of(chunk: Chunk) -> u32 { return min(chunk.column + CHUNK, chunk.segment_len); }
