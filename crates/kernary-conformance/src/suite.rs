//! Selects cases, builds them and runs them.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::mpsc;

use kernary_core::backend::{KernelDef, OpDef};
use kernary_core::{Device, Error, Result, Support, Target};
use rayon::prelude::*;

use crate::case::Case;
use crate::draw::Draw;
use crate::ops::{self, OpSuite};
use crate::trial::Trial;
use crate::{Outcome, Progress, Report, Tier, Verdict, agreement};

/// All the cases of a run are held at once.
const MOST_DRAWS: u32 = 10_000;
/// Of so many quick cases, one runs a formula's kernel that another shadows. Each variant costs a GPU backend a compile.
const FORMULA_SAMPLE: usize = 8;

/// Runs the cases of `tier` on every kernel of `device` that accepts them, after building them in parallel.
///
/// `filter` is words that must each occur in a case's line, from the start of a name or number: `rms_norm f16`,
/// or the whole line of a failure. An empty one selects everything, and then also checks that every op has
/// an oracle and every kernel a case. One that selects nothing is an error. The line of a drawn case finds it
/// whatever the tier.
///
/// Where a hand-written kernel comes before a formula's, [`Tier::Quick`] runs the latter on a fixed eighth of the
/// cases, unless the filter selects only one.
pub fn run(device: &Device, tier: Tier, filter: &str, progress: impl FnMut(Progress<'_>)) -> Result<Report> {
    run_cases(device, select(tier, filter)?, filter, progress)
}

/// As [`run`], for a backend that has only some ops, dtypes or options: any case may be refused.
///
/// A backend that passes keeps passing when a release adds an op or an option.
pub fn run_partial(
    device: &Device,
    tier: Tier,
    filter: &str,
    progress: impl FnMut(Progress<'_>),
) -> Result<Report> {
    let cases = select(tier, filter)?.into_iter().map(|(suite, case)| (suite, case.may_refuse()));
    run_cases(device, cases.collect(), filter, progress)
}

/// As [`run`], on a quick case of each of `ops` for each dtype and each kernel that comes first for one.
pub fn run_sample(device: &Device, ops: &[&OpDef], progress: impl FnMut(Progress<'_>)) -> Result<Report> {
    let (mut cases, mut kinds) = (all_cases(), HashSet::new());
    cases.retain(|(_, case)| ops.contains(&case.op) && case.tier == Tier::Quick && !case.may_refuse);
    let size = |case: &Case| case.specs().map(|(.., spec)| spec.layout.len()).max();
    cases.sort_by_key(|(_, case)| (case.name.is_some(), Reverse(size(case))));
    let first_kernel = |case: &Case| query(device.target(), case).ok().and_then(|support| support.kernel());
    cases.retain(|(_, case)| kinds.insert((case.op, case.dtype(), first_kernel(case))));
    cases.iter_mut().for_each(|(_, case)| case.spares_formulas = true);
    run_cases(device, cases, "a sample", progress)
}

fn run_cases(
    device: &Device,
    cases: Vec<(&'static OpSuite, Case)>,
    filter: &str,
    mut progress: impl FnMut(Progress<'_>),
) -> Result<Report> {
    device.synchronize()?;
    let mut report = Report::default();
    let is_passed = |outcome: &Outcome| outcome.verdict == Verdict::Passed;
    let built = build(device.target(), &cases, filter, |step| {
        let outcomes: Vec<_> = step.outcomes.iter().filter(|outcome| !is_passed(outcome)).cloned().collect();
        progress(Progress { outcomes: &outcomes, ..step });
    });
    report.outcomes.extend(built.iter().flatten().filter(|outcome| !is_passed(outcome)).cloned());

    // A drawn case that is refused must be refused by a run as well, unless its weight cannot even be packed.
    let can_be_set_up =
        |case: &Case| !matches!(case.described(device.target()), Err(Error::Unsupported { .. }));
    let has_work = |((_, case), built): &(&(_, Case), &Vec<Outcome>)| {
        built.iter().any(is_passed)
            || case.draw.is_some() && !built.iter().any(Outcome::is_failure) && can_be_set_up(case)
    };
    let jobs: Vec<_> = cases.iter().zip(&built).filter(has_work).collect();
    let mut done = 0;
    // Faults belong to the device, so it runs one case at a time. Oracles are computed a batch ahead.
    for batch in jobs.chunks(rayon::current_num_threads()) {
        let trials = batch.par_iter().map(|((suite, case), built)| {
            (!case.is_invalid && built.iter().any(is_passed)).then(|| Trial::new(suite, case))
        });
        for (trial, ((_, case), built)) in trials.collect::<Vec<_>>().iter().zip(batch) {
            let start = report.outcomes.len();
            let agreement = case.draw.map(|_| Outcome::new(case, None, agreement::check(device, case)));
            report.outcomes.extend(agreement.filter(|outcome| case.is_invalid || outcome.is_failure()));
            for outcome in built.iter().filter(|outcome| is_passed(outcome)) {
                let Some(trial) = trial else { break };
                let verdict = shortage(device, case)
                    .unwrap_or_else(|| trial.run(device, outcome.kernel.unwrap_or_default()).0);
                report.outcomes.push(Outcome { verdict, ..outcome.clone() });
            }
            done += 1;
            // The first wait clears a fault that a failed case left behind.
            let lost = device.synchronize().or_else(|_| device.synchronize()).err();
            if let Some(error) = &lost {
                let why = format!("is unusable, so {} more cases did not run: {error}", jobs.len() - done);
                report.outcomes.push(Outcome::new(device.name(), None, Verdict::Failed(why)));
            }
            progress(Progress {
                stage: "running",
                done,
                total: jobs.len(),
                outcomes: &report.outcomes[start..],
            });
            if lost.is_some() {
                return Ok(report);
            }
        }
    }
    Ok(report)
}

/// Builds the cases of `tier` for every kernel of `target` that accepts them, with no device.
///
/// The cases cover the sizes, dtypes, alignments and options by which kernels pick variants, so this compiles
/// a covering set. Filters, refusals and unreached kernels are treated as in [`run`].
pub fn compile(
    target: &Target,
    tier: Tier,
    filter: &str,
    progress: impl FnMut(Progress<'_>),
) -> Result<Report> {
    Ok(Report { outcomes: build(target, &select(tier, filter)?, filter, progress).concat() })
}

pub(crate) fn all_cases() -> Vec<(&'static OpSuite, Case)> {
    ops::ALL.iter().flat_map(|&suite| (suite.cases)().into_iter().map(move |case| (suite, case))).collect()
}

/// One case for each op.
pub(crate) fn drawn_cases(draw: Draw) -> impl Iterator<Item = (&'static OpSuite, Case)> {
    ops::ALL.iter().filter_map(move |&suite| Some((suite, draw.case(suite.op)?)))
}

fn select(tier: Tier, filter: &str) -> Result<Vec<(&'static OpSuite, Case)>> {
    let is_match = |(_, case): &(_, Case)| matches(&case.to_string(), filter);
    let (mut selected, others): (Vec<_>, Vec<_>) = match (Draw::named_in(filter), tier) {
        (Some(draw), _) => (drawn_cases(draw).filter(is_match).collect(), Vec::new()),
        (None, Tier::Drawn { seed, draws: draws @ 1..=MOST_DRAWS }) => {
            let all = (0..draws).flat_map(|number| drawn_cases(Draw { seed, number }));
            (all.filter(is_match).collect(), Vec::new())
        }
        (None, Tier::Drawn { draws, .. }) => {
            let message = format!("`draws` is {draws}, but must be from 1 to {MOST_DRAWS}");
            return Err(Error::invalid("conformance", message));
        }
        _ => {
            let cases = if tier == Tier::Quick { with_sampled_formulas(all_cases()) } else { all_cases() };
            cases.into_iter().filter(is_match).partition(|(_, case)| tier.includes(case.tier))
        }
    };
    // A failure's line must find it again, whichever tier it came from.
    if let [(_, only)] = &mut selected[..] {
        only.spares_formulas = false;
    }
    if !selected.is_empty() {
        return Ok(selected);
    }
    let hint = match others.iter().map(|(_, case)| case.tier).min() {
        Some(other) => format!("the {other} tier has some"),
        None => "use words from a case's line, such as `rms_norm bf16`".into(),
    };
    Err(Error::invalid("conformance", format!("no case of the {tier} tier matches {filter:?}; {hint}")))
}

/// The sample has at least one case of each op in each dtype, and every row that blocks share, for a sanitizer to see.
fn with_sampled_formulas(mut cases: Vec<(&'static OpSuite, Case)>) -> Vec<(&'static OpSuite, Case)> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    for (_, case) in cases.iter_mut().filter(|(_, case)| case.tier == Tier::Quick) {
        case.spares_formulas = case.name != Some("shared-row");
        if !case.may_refuse {
            groups.entry((case.op, case.dtype())).or_default().push(case);
        }
    }
    for group in groups.into_values() {
        // Counted from the middle, since the first cases are the smallest.
        let first = group.len() / 2 % FORMULA_SAMPLE;
        group.into_iter().skip(first).step_by(FORMULA_SAMPLE).for_each(|case| case.spares_formulas = false);
    }
    cases
}

fn matches(line: &str, filter: &str) -> bool {
    let starts_word = |(at, _): (usize, &str)| !line[..at].ends_with(|before: char| before.is_alphanumeric());
    filter.split_whitespace().all(|word| line.match_indices(word).any(starts_word))
}

pub(crate) fn query(target: &Target, case: &Case) -> Result<Support> {
    target.query(case.described(target)?)
}

/// The outcomes of building each case, and last those of the checks on the suite's reach.
fn build(
    target: &Target,
    cases: &[(&OpSuite, Case)],
    filter: &str,
    mut progress: impl FnMut(Progress<'_>),
) -> Vec<Vec<Outcome>> {
    let total = cases.len() + 1;
    let mut built = vec![Vec::new(); total];
    let (sender, receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            (0..total).into_par_iter().with_max_len(1).for_each(|position| {
                let outcomes = match cases.get(position) {
                    Some((_, case)) => build_case(target, case),
                    None if filter.trim().is_empty() => gaps(target),
                    None => Vec::new(),
                };
                // The receiver goes away only if `progress` panics.
                let _ = sender.send((position, outcomes));
            });
        });
        for (done, (position, outcomes)) in (1..).zip(receiver) {
            progress(Progress { stage: "building", done, total, outcomes: &outcomes });
            built[position] = outcomes;
        }
    });
    built
}

fn build_case(target: &Target, case: &Case) -> Vec<Outcome> {
    let line = case.to_string();
    let support = match query(target, case) {
        Err(Error::Invalid { .. }) if case.is_invalid => {
            return vec![Outcome::new(line, None, Verdict::Passed)];
        }
        Ok(_) if case.is_invalid => {
            return vec![Outcome::new(
                line,
                None,
                Verdict::Failed("is invalid, but a query answers it".into()),
            )];
        }
        Ok(support) => support,
        // The target cannot pack the case's weight.
        Err(error @ Error::Unsupported { .. }) if case.may_refuse => {
            return vec![Outcome::new(line, None, Verdict::Unsupported(error.to_string()))];
        }
        Err(error) => return vec![Outcome::new(line, None, Verdict::Failed(error.to_string()))],
    };
    if support.kernel().is_none() {
        let verdict = if case.may_refuse { Verdict::Unsupported } else { Verdict::Failed };
        return vec![Outcome::new(line, None, verdict(support.to_string()))];
    }
    let build = |&kernel: &&'static str| {
        let built = case.described(target).and_then(|call| target.compile(call.using(kernel)));
        Outcome::new(
            &line,
            Some(kernel),
            built.map_or_else(|e| Verdict::Failed(e.to_string()), |()| Verdict::Passed),
        )
    };
    let is_formula =
        |name| target.kernels().iter().any(|kernel| kernel.name() == name && kernel.is_formula());
    let is_spared = |name| case.spares_formulas && support.kernel() != Some(name) && is_formula(name);
    support.accepted().iter().filter(|name| !is_spared(**name)).map(build).collect()
}

/// Ops with no oracle, and kernels that no case of any tier reaches.
fn gaps(target: &Target) -> Vec<Outcome> {
    let untested = kernary_core::ops::ALL.iter().filter(|op| ops::suite_of(op).is_none());
    let untested = untested.map(|op| Outcome::new(op.name(), None, Verdict::Failed("has no oracle".into())));
    let answers: Vec<_> = all_cases().iter().filter_map(|(_, case)| query(target, case).ok()).collect();
    untested.chain(target.kernels().iter().filter_map(|kernel| unreached(kernel, &answers))).collect()
}

fn unreached(kernel: &KernelDef, answers: &[Support]) -> Option<Outcome> {
    if answers.iter().any(|support| support.accepted().contains(&kernel.name())) {
        return None;
    }
    let refusals =
        answers.iter().flat_map(Support::refusals).filter(|refusal| refusal.kernel() == kernel.name());
    let reasons: Vec<_> = refusals.map(|refusal| refusal.reason()).collect();
    // A reason that is word for word the same for most problems is about the device, not about them.
    let is_usual =
        |reason: &&&str| 2 * reasons.iter().filter(|other| other == reason).count() > reasons.len();
    let verdict = match (reasons.iter().find(is_usual), reasons.first()) {
        (Some(usual), _) => Verdict::Unsupported(format!("refuses everything here: it {usual}")),
        // Core adds these to every target, whether or not it has their steps.
        (None, first) if kernel.name().ends_with("/composed") => {
            let reason = first.unwrap_or(&"takes a packed weight, which nothing here makes");
            Verdict::Unsupported(format!("refuses everything here: it {reason}"))
        }
        (None, first) => {
            Verdict::Failed(format!("no case reaches it: it {}", first.unwrap_or(&"has no cases")))
        }
    };
    Some(Outcome::new(kernel.op().name(), Some(kernel.name()), verdict))
}

/// A huge case is not tried where it might get the process killed instead of an error.
pub(crate) fn shortage(device: &Device, case: &Case) -> Option<Verdict> {
    const ALWAYS_TRIED: u64 = 2 << 30;
    let needed: u64 = case.specs().map(|(.., spec)| spec.layout.span_bytes() as u64).sum();
    let fits =
        needed <= ALWAYS_TRIED || device.info().memory_bytes.is_some_and(|total| needed <= total / 4 * 3);
    (!fits).then(|| {
        Verdict::Unsupported(format!("needs a device known to have {} GB", needed / 750_000_000 + 1))
    })
}
