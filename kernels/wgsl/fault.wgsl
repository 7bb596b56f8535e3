// Reports bad data to the host. The first report of a submission stands.
//
// Imports: prelude
// Host: fault

const NO_ROW = ~0u;

var<workgroup> lowest_row: atomic<u32>;

fn report(kind: u32, row: u32, found: vec2u, limit: u32) {
    if atomicExchange(&fault.claimed, 1u) != 0u { return; }
    fault.kind = kind;
    fault.row = row;
    fault.limit = limit;
    fault.found = found;
}

// Whether this thread holds the workgroup's lowest bad row. Reporting that one gives the same error on every run.
fn is_lowest(row: u32) -> bool {
    if thread == 0u { atomicStore(&lowest_row, NO_ROW); }
    workgroupBarrier();
    if row != NO_ROW { atomicMin(&lowest_row, row); }
    workgroupBarrier();
    return row != NO_ROW && row == atomicLoad(&lowest_row);
}
