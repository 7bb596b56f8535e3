use kernary_conformance::{Tier, Verdict, run_partial};

#[test]
fn every_kernel_conforms() -> kernary_core::Result<()> {
    let report = run_partial(&thread_backend::open(), Tier::Quick, "", |_| {})?;
    report.failures().for_each(|failure| println!("{failure}"));
    println!("{report}");
    assert!(report.is_success());

    // A kernel that refused everything would have failed nothing.
    for kernel in ["softmax/rows", "grad_norm/two_pass", "embedding/rows"] {
        let mut outcomes = report.outcomes().iter().filter(|outcome| outcome.kernel == Some(kernel));
        assert!(outcomes.any(|outcome| outcome.verdict == Verdict::Passed), "{kernel} never ran");
    }
    Ok(())
}

#[test]
fn random_cases_conform() -> kernary_core::Result<()> {
    let report = run_partial(&thread_backend::open(), Tier::Drawn { seed: 0, draws: 10 }, "", |_| {})?;
    report.failures().for_each(|failure| println!("{failure}"));
    assert!(report.is_success());
    Ok(())
}
