// For rows that may be too long for one team. Such a row IS_CUT into spans, each with its own team, and the kernel
// runs once for each stage of its work. A stage leaves every span's part of a reduction for the later ones, and the
// last writes the results. A row that is not cut goes through all stages in one run.
//
// Imports: prelude
// Host: p.span_len, p.spans, p.stage, span_parts

const IS_CUT = HAS_SPAN_PARTS;
const LAST_STAGE = 3u;
var<private> span: u32;

// Gives a team its span, and returns its row.
fn enter_span(team: u32) -> u32 {
    if !IS_CUT { return team; }
    span = team % p.spans;
    return team / p.spans;
}

// The ends of the span in a row of `len`, in the kernel's own unit. It is empty unless the work `is_due`.
fn span_start() -> u32 { return select(0u, span * p.span_len, IS_CUT); }

fn span_end(len: u32, is_due: bool) -> u32 {
    if !IS_CUT { return len; }
    return select(0u, min(span_start() + p.span_len, len), is_due);
}

// Whether this team writes what a row has only one of.
fn speaks_for_row() -> bool { return !IS_CUT || (span == 0u && p.stage == LAST_STAGE); }

// A row of `span_parts` has three words for each stage but the last, and then one that `as_at_first` keeps.
fn part_of(row: u32, of_span: u32) -> u32 { return row * p.spans + of_span; }
