//! What is compiled, and when.

mod support;

use kernary_core::ops::{
    AdamW, AdamWConfig, CopyInto, Embedding, EmbeddingBackward, Fill, Fp6Pack, GradNorm, Lamb, LambConfig,
    LinearCrossEntropy, RmsNorm, RmsNormBackward, SwigluBackward,
};
use kernary_core::policy::Overrides;
use kernary_core::{DType, Device, Layout, Result, Tensor};
use kernary_hpu::{open, target};
use support::{Handle, count};

fn layout(shape: &[usize]) -> Layout {
    Layout::new(DType::F32, shape).unwrap()
}

fn zeros<const N: usize>(device: &Device, shape: &[usize]) -> [Tensor; N] {
    [(); N].map(|()| device.zeros(layout(shape)).unwrap())
}

/// Calls that a launch must never make.
fn slow_calls() -> [u64; 4] {
    ["synGraphCompile", "synRecipeDeSerialize", "synDeviceMalloc", "synStreamSynchronize"].map(count)
}

#[test]
fn a_training_loop_compiles_allocates_and_waits_only_in_its_first_step() {
    support::gaudi3().run(|| train().unwrap());
}

fn train() -> Result<()> {
    let device = open(0)?;
    let noise = |seed: usize| Vec::from_iter((0..32).map(|at| ((at * at + seed) % 7) as f32 / 7.0 - 0.5));
    let (mut table, mut head) = (device.upload(&noise(1), &[4, 8])?, device.upload(&noise(2), &[4, 8])?);
    let [mut dtable, mut dhead, mut m1, mut v1, mut m2, mut v2] = zeros(&device, &[4, 8]);
    let [mut step1, mut step2] = [device.upload(&[0i64], &[])?, device.upload(&[0i64], &[])?];
    let ([mut norm], mut losses, mut after_the_first) =
        (zeros(&device, &[]), zeros::<20>(&device, &[]), None);
    for (step, loss) in losses.iter_mut().enumerate() {
        let (tokens, labels) = (device.upload(&[0, 1, 2, 3], &[4])?, device.upload(&[1i64, 2, 3, 0], &[4])?);
        let [mut x, mut y, mut dy, mut dx] = zeros(&device, &[4, 8]);
        // Both pass through their defaults, which makes another problem but no other graph.
        let (lr, scale) = ([0.1, 1e-3, 0.05][step % 3], [1024.0, 512.0, 1.0, 4.0][step % 4]);
        device.run(Embedding::new(&table, &tokens, &mut x))?;
        device.run(RmsNorm::new(&x, &mut y))?;
        let head_loss = LinearCrossEntropy::new(&y, &head, &labels, loss).grad_scale(scale);
        device.run(head_loss.dx(&mut dy).dweight(&mut dhead))?;
        device.run(RmsNormBackward::new(&x, &dy, &mut dx))?;
        device.run(EmbeddingBackward::new(&dx, &tokens, &mut dtable))?;
        device.run(GradNorm::new([&dtable, &dhead], &mut norm))?;
        let lamb = Lamb::new([&mut table], [&dtable], [&mut m1], [&mut v1], &mut step1).loss_scale(scale);
        device.run(lamb.config(&LambConfig::apex().lr(lr)).grad_norm(&norm))?;
        let adamw = AdamW::new([&mut head], [&dhead], [&mut m2], [&mut v2], &mut step2).loss_scale(scale);
        device.run(adamw.config(&AdamWConfig::default().lr(lr)))?;
        assert_eq!(slow_calls(), *after_the_first.get_or_insert_with(slow_calls), "step {step}");
    }
    let [first, last] = [&losses[0], &losses[19]].map(|loss| device.download::<f32>(loss).unwrap()[0]);
    assert!(last < first / 10.0, "{first} to {last}");
    assert_eq!((device.download::<i64>(&step1)?, support::violations()), (vec![20], 0));
    Ok(())
}

#[test]
fn a_list_of_equal_layers_shares_few_recipes_and_launches() {
    support::gaudi2().run(|| {
        let device = open(0).unwrap();
        let list = || Vec::from_iter((0..320).map(|at| device.zeros(layout(&[[3, 8][at % 2]])).unwrap()));
        let ([mut params, grads, mut m, mut v], [mut ratios]) =
            ([(); 4].map(|()| list()), zeros(&device, &[320]));
        let mut step = device.upload(&[0i64], &[]).unwrap();
        device
            .run(Lamb::new(&mut params, &grads, &mut m, &mut v, &mut step).trust_ratios(&mut ratios))
            .unwrap();
        // One for the step's rates, and then one recipe for each size and a launch for 32 tensors.
        assert_eq!((count("synGraphCompile"), count("synLaunchWithExternalEvents")), (3, 11));
        assert_eq!(device.download::<f32>(&ratios).unwrap(), [1.0; 320]);
    });
}

#[test]
fn a_recipe_compiled_with_no_card_comes_from_the_disk() {
    support::gaudi3().run(|| {
        let compile = |name| target(name).unwrap().compile(Fill::new(layout(&[5]), 2.0)).unwrap();
        let fill = || {
            let device = open(0).unwrap();
            let [mut tensor] = zeros(&device, &[5]);
            device.run(Fill::new(&mut tensor, 3.0)).unwrap();
            assert_eq!(device.download::<f32>(&tensor).unwrap(), [3.0; 5]);
            (count("synGraphCompile"), count("synRecipeDeSerialize"))
        };
        kernary_hpu::TARGETS.iter().copied().for_each(compile);
        assert_eq!(count("synDeviceAcquireByModuleId"), 0);
        assert_eq!(fill(), (2, 1));
        for entry in std::fs::read_dir(kernary_core::env::cache_dir().unwrap().join("hpu")).unwrap() {
            std::fs::write(entry.unwrap().path(), [7; 100]).unwrap();
        }
        assert_eq!((fill(), fill(), support::violations()), ((3, 1), (3, 2), 0));
    });
}

#[test]
fn the_recipes_in_memory_are_bounded_and_outlive_their_launches() {
    // A file for a folder turns the disk cache off.
    support::gaudi2().with("KERNARY_CACHE_DIR", "/dev/null").run(|| {
        let device = open(0).unwrap();
        let [x, mut y] = zeros(&device, &[5000]);
        for len in 1..=4200 {
            let (x, y) = (x.view().narrow(0, 0, len).unwrap(), y.view_mut().narrow(0, 0, len).unwrap());
            device.run(CopyInto::new(x, y)).unwrap();
        }
        assert_eq!(
            (count("synGraphCompile"), support::live(Handle::Recipe), support::violations()),
            (4200, 4096, 0)
        );
    });
}

#[test]
fn operands_may_lie_in_each_others_gaps() {
    support::gaudi2().run(|| {
        let device = open(0).unwrap();
        let gate_up = device.upload(&[0.0f32, 0.0, 2.0, 4.0, 0.0, 20.0, 6.0, 8.0], &[2, 4]).unwrap();
        let (dy, [mut gradients]) = (device.upload(&[1.0f32; 4], &[2, 2]).unwrap(), zeros(&device, &[2, 4]));
        device.run(SwigluBackward::halves(&gate_up, &dy, &mut gradients)).unwrap();
        let found = device.download::<f32>(&gradients).unwrap();
        let expected = [1.0, 2.0, 0.0, 0.0, 3.0, 8.0, 0.0, 20.0];
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-5),
            "{found:?}"
        );
        assert_eq!((count("synGraphCompile"), support::violations()), (2, 0));
    });
}

#[test]
fn a_query_needs_no_library_and_gives_its_reasons() {
    let (target, x) = (target("gaudi2").unwrap(), layout(&[2, 8]));
    let custom = target.query(RmsNorm::new(x, x).eps(1e-5)).unwrap();
    assert_eq!(custom.kernel(), Some("rms_norm/elementary"));
    assert!(custom.refusals()[0].reason().contains("default `eps`"));

    let scattered = Layout::strided(DType::F32, &[2; 6], &[1, 2, 4, 8, 16, 32]).unwrap();
    let indices = Layout::new(DType::I32, &[2]).unwrap();
    for (support, reason) in [
        (target.query(CopyInto::new(scattered, layout(&[2; 6]))), "at most 5 dimensions of `src`"),
        (target.query(Embedding::new(layout(&[1 << 31, 8]), indices, x)), "fewer than 2³¹ rows"),
    ] {
        let said = support.unwrap().to_string();
        assert!(said.starts_with("unsupported") && said.contains(reason), "{said}");
    }
    let packed = Fp6Pack::layout(&target, Layout::new(DType::E3m2, &[64, 4096]).unwrap()).unwrap();
    assert_eq!(packed.span_bytes(), 64 * 4096 * 6 / 8);
}

/// The stand-in has no settings, so a compilation that needs one fails.
#[test]
fn a_recipe_on_disk_does_not_serve_other_settings_of_the_compiler() {
    support::gaudi2().run(|| {
        let compile = |overrides: Overrides| {
            let row = layout(&[1, 8]);
            kernary_hpu::target_with("gaudi2", &overrides)?.compile(RmsNorm::new(row, row))
        };
        compile(Overrides::new()).unwrap();
        assert!(!support::called().iter().any(|function| function.starts_with("synConfiguration")));
        let error = compile(Overrides::new().set("hpu", "graph_compiler", ["RUN_TPC_FUSER=false"]));
        assert!(error.unwrap_err().to_string().contains("Synapse refuses"));
    });
}
