//! Checks the sharded optimizers against one process, with as many ranks as `mpirun` starts: 1, 2, 3 or 6.
//!
//! ```text
//! mpirun -n 3 sharded [FOLDER]
//! ```
//!
//! A run leaves its state in `FOLDER`, and loads what runs with other numbers of ranks have left there.

mod pair;

use std::error::Error;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use kernary::DType::{self, Bf16, F16, F32};
use kernary::collective::Communicator;
use kernary::ops::Fill;
use kernary::optim::{AdamW, AdamWConfig, Builder, Config, Lamb, LambConfig};
use kernary::policy::{self, GradientCollective, Overrides};
use kernary::{Layout, Result};
use pair::{BATCH, Pair, assert_close, grouped, params};

const MIXED: &[DType] = &[F32, Bf16, F32, F16, F16];

fn join(collective: GradientCollective, bucket_bytes: usize) -> Result<Communicator> {
    let overrides = Overrides::new().set("cpu", "gradient_collective", collective);
    Communicator::mpi(&policy::open_with("cpu", &overrides.set("cpu", "bucket_bytes", bucket_bytes))?)
}

/// The large `eps` makes a step depend on the size of the gradients, and so on their mean and their clipping.
fn lamb() -> Builder<LambConfig> {
    let mut config = LambConfig::apex().lr(0.1);
    (config.eps, config.always_adapt) = (1e-2, true);
    Lamb::builder(&[config, config.weight_decay(0.0).max_grad_norm(None)])
}

fn adamw() -> Builder<AdamWConfig> {
    let mut config = AdamWConfig::default().lr(0.1);
    config.eps = 1e-2;
    AdamW::builder(&[config.max_grad_norm(Some(1.0)), config.weight_decay(0.0)]).amsgrad(true)
}

fn trained<C: Config>(ranks: &Communicator, builder: &Builder<C>, dtypes: &[DType]) -> Result<Pair<C>> {
    let mut pair = Pair::new(ranks, builder, dtypes)?;
    (0..2).try_for_each(|batch| pair.step(batch, false))?;
    pair.assert_same(&format!("{builder:?} on {dtypes:?}"))?;
    Ok(pair)
}

fn steps_match_one_process(ranks: &Communicator) -> Result<()> {
    let mut pair = trained(ranks, &lamb(), &[F32])?;
    pair.sharded.configs_mut()[1].lr = 0.03;
    pair.alone.configs_mut()[1].lr = 0.03;
    pair.step(2, false)?;
    pair.assert_same("a new learning rate")?;
    assert_close(&pair.sharded.trust_ratios()?, &pair.alone.trust_ratios()?, 1e-5, "trust ratios");

    let whole_state: usize = pair.params.iter().map(|param| 8 * param.layout().len()).sum();
    assert!(pair.sharded.state_bytes() <= whole_state / ranks.ranks() + 512 * pair.params.len());

    trained(ranks, &Lamb::builder(&[LambConfig::deepspeed().lr(0.1); 2]), MIXED)?;
    trained(ranks, &lamb().pure_bf16(true).stochastic_rounding(7), MIXED)?;
    trained(ranks, &adamw(), MIXED).map(drop)
}

fn a_nan_on_one_rank_skips_the_step_on_all<C: Config>(
    ranks: &Communicator,
    builder: &Builder<C>,
) -> Result<()> {
    let mut pair = Pair::new(ranks, builder, MIXED)?;
    pair.sharded.set_skip_non_finite(true);
    pair.alone.set_skip_non_finite(true);
    for (batch, has_nan) in [false, true, false].into_iter().enumerate() {
        pair.step(batch, has_nan)?;
        assert_eq!(pair.sharded.last_step()?.skipped, has_nan);
        pair.assert_same("around a NaN")?;
    }
    assert_eq!(pair.sharded.step_count()?, 2);
    Ok(())
}

/// Each rank's gradient fits its dtype, and their sum does not.
fn sixteen_bit_gradients_are_summed_in_f32(ranks: &Communicator) -> Result<()> {
    let (dev, count) = (ranks.device(), ranks.ranks() as f64);
    for (dtype, first, others) in [(F16, 60_000.0, 60_000.0), (Bf16, 256.0, 1.0)] {
        let param = dev.zeros(Layout::new(dtype, &[400])?)?;
        let mut sharded = lamb().build_sharded(ranks, [(&param, 0)])?;
        let (_, mut grads) = sharded.params_and_grads()?;
        dev.run(Fill::new(grads.remove(0), if ranks.rank() == 0 { first } else { others }))?;
        sharded.step()?;
        let norm = 20.0 * (first + (count - 1.0) * others) / count;
        assert_close(sharded.last_step()?.grad_norm.as_slice(), &[norm as f32], 1e-5, dtype.name());
    }
    Ok(())
}

/// Returns the numbers of ranks whose state was loaded.
fn state_loads_at_other_numbers_of_ranks<C: Config>(
    ranks: &Communicator,
    builder: &Builder<C>,
    path: impl Fn(&str) -> PathBuf,
) -> Result<Vec<usize>> {
    let first = trained(ranks, builder, MIXED)?;
    let (of_one_device, of_ranks) = (path("alone"), |count: usize| path(&count.to_string()));
    if ranks.rank() == 0 {
        first.alone.save(&of_one_device)?;
    }
    first.sharded.save(of_ranks(ranks.ranks()))?;
    let counts = Vec::from_iter((1..=BATCH).filter(|&count| of_ranks(count).exists()));
    for saved in counts.iter().map(|&count| of_ranks(count)) {
        for [for_sharded, for_alone] in [[&saved, &of_one_device], [&of_one_device, &saved]] {
            let mut resumed = Pair::new(ranks, builder, MIXED)?;
            resumed.take_params(&first)?;
            resumed.sharded.load(for_sharded)?;
            resumed.alone.load(for_alone)?;
            resumed.step(2, false)?;
            resumed.assert_same(&format!("resumed from {for_sharded:?}"))?;
            assert_eq!(resumed.sharded.step_count()?, 3);
        }
    }
    Ok(counts)
}

fn assert_fails<T: Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

/// Each is followed by more collectives, which would hang if a rank had left early.
fn failures_on_one_rank_reach_all(ranks: &Communicator, folder: &Path) -> Result<()> {
    let (is_odd, good) = (ranks.rank() == ranks.ranks() - 1, folder.join("lamb-alone.safetensors"));
    let mut pair = Pair::new(ranks, &lamb(), MIXED)?;
    assert_fails(pair.sharded.save(folder.join("no/such/folder")), "cannot be written");
    assert_fails(pair.sharded.load(if is_odd { folder.join("missing") } else { good }), "missing");
    pair.step(0, false)?;
    pair.assert_same("after a failed load")?;
    if ranks.ranks() == 1 {
        return Ok(());
    }

    let (dev, own) = (ranks.device(), params(ranks.device(), &[F32], 0)?);
    let build = |builder: Builder<_>, params: &[_]| builder.build_sharded(ranks, grouped(params));
    let mut reshaped = params(dev, &[F32], 0)?;
    reshaped[2] = dev.upload(&[0f32; 2], if is_odd { &[2, 1] } else { &[2] })?;
    assert_fails(build(lamb(), &reshaped), "`params[2]` is f32[2] in group 1 on rank 0 and f32[2, 1]");
    assert_fails(build(lamb(), &own[..own.len() - usize::from(is_odd)]), "`params[7]`");
    assert_fails(build(lamb().pure_bf16(is_odd), &own), "`pure_bf16` is false on rank 0 and true");
    let config = LambConfig::optax().weight_decay(f64::from(u8::from(is_odd)));
    assert_fails(build(Lamb::builder(&[config; 2]), &own), "`configs[0].weight_decay`");
    let built = if is_odd {
        adamw().build_sharded(ranks, grouped(&own)).map(drop)
    } else {
        build(lamb(), &own).map(drop)
    };
    assert_fails(built, "`optimizer` is lamb on rank 0 and adamw");
    let elsewhere = params(&if is_odd { kernary::open("cpu")? } else { dev.clone() }, &[F32], 0)?;
    assert_fails(build(lamb(), &elsewhere), "the optimizer's instance of cpu");

    let mut sharded = build(lamb(), &own)?;
    sharded.set_skip_non_finite(is_odd);
    assert_fails(sharded.step(), "`skip_non_finite` is false on rank 0 and true");

    let collective = if is_odd { GradientCollective::Auto } else { GradientCollective::AllReduce };
    let policies = [
        ("`gradient_collective`", join(collective, 4096)?),
        ("`bucket_bytes`", join(GradientCollective::Auto, 4096 << usize::from(is_odd))?),
    ];
    for (key, ranks) in policies {
        assert_fails(lamb().build_sharded(&ranks, grouped(&params(ranks.device(), &[F32], 0)?)), key);
    }
    Ok(())
}

/// The text that rank 0 gives.
fn from_first(ranks: &Communicator, text: &str) -> Result<String> {
    let letters = Vec::from_iter(text.chars().map(|letter| letter as i32).chain([0; 4096]).take(4096));
    let mut letters = ranks.device().upload(&letters, &[4096])?;
    ranks.broadcast(&mut letters, 0)?;
    let letters = ranks.device().download::<i32>(&letters)?.into_iter().take_while(|&letter| letter != 0);
    Ok(letters.filter_map(|letter| char::from_u32(letter as u32)).collect())
}

fn main() -> Result<(), Box<dyn Error>> {
    let ranks = join(GradientCollective::ReduceScatter, 16_384)?;
    let count = ranks.ranks();
    if !BATCH.is_multiple_of(count) {
        return Err(
            format!("there are {count} ranks, but their number must divide the batch of {BATCH}").into()
        );
    }
    let passed = |what: &str| {
        if ranks.rank() == 0 {
            println!("passed with {count} of MPI's ranks: {what}");
        }
    };

    for wanted in [GradientCollective::AllReduce, GradientCollective::ReduceScatter, GradientCollective::Auto]
    {
        let ranks = join(wanted, 16_384)?;
        let chosen = Pair::new(&ranks, &lamb(), &[F32])?.sharded.gradient_collective();
        assert!(chosen != GradientCollective::Auto && [chosen, GradientCollective::Auto].contains(&wanted));
        ranks.agree("sharded", [("collective", chosen.name())])?;
        steps_match_one_process(&ranks)?;
        sixteen_bit_gradients_are_summed_in_f32(&ranks)?;
        a_nan_on_one_rank_skips_the_step_on_all(&ranks, &lamb())?;
        a_nan_on_one_rank_skips_the_step_on_all(&ranks, &adamw())?;
        passed(&format!("steps and a NaN under {}", wanted.name()));
    }

    let temporary = tempfile::tempdir()?;
    let folder = std::env::args().nth(1).unwrap_or_else(|| temporary.path().display().to_string());
    let folder = PathBuf::from(from_first(&ranks, &folder)?);
    fs::create_dir_all(&folder)?;
    let path = |optimizer: &str, saver: &str| folder.join(format!("{optimizer}-{saver}.safetensors"));
    state_loads_at_other_numbers_of_ranks(&ranks, &adamw(), |saver| path("adamw", saver))?;
    let counts = state_loads_at_other_numbers_of_ranks(&ranks, &lamb(), |saver| path("lamb", saver))?;
    passed(&format!("state to and from one device, and from {counts:?} ranks"));

    failures_on_one_rank_reach_all(&ranks, &folder)?;
    passed("failures and disagreements");
    Ok(())
}
