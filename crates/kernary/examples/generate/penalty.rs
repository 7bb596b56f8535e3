//! transformers' `repetition_penalty`, as an op of this program's own.

/// Makes the tokens that a sequence already has less likely.
#[kernary::op("repetition_penalty", formula)]
pub struct RepetitionPenalty {
    #[slot(rows)]
    logits: Input,
    /// Each sequence's last token.
    #[slot(labels(logits))]
    last: Input,
    /// 1 for each token before that, and 0 for the others.
    #[slot(like(logits))]
    seen: Input,
    #[slot(like(logits))]
    penalized: Output,
    #[slot(like(logits))]
    seen_next: Output,
    #[slot(default(1.0, Positive))]
    penalty: f64,
}

fn formula(op: Terms<'_>) {
    let is_seen = op.seen.equals(1.0) | op.last.one_hot();
    let lowered = op.logits.less(0.0).select(op.logits * op.penalty, op.logits / op.penalty);
    op.penalized.set(is_seen.select(lowered, op.logits));
    op.seen_next.set(is_seen.select(1.0, 0.0));
}
