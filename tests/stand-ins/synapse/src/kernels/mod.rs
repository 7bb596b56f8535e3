//! The kernels that the stand-in knows. Each is one that Intel's sources show, with the dtypes that they show.
//!
//! A kernel's name is a stem, and for a vector kernel a dtype. Operand orders follow `scripts/hpu_op.yaml` and
//! `hpu_ops/backend` in the PyTorch bridge; parameters follow `perf_lib_layer_params.h` and
//! `synapse_common_types.h`. Synapse tells the versions of a parameter struct apart by size.

mod elementwise;
mod lanes;
mod movement;
mod norms;
mod product;
mod subnormals;

use crate::abi::Status;
use crate::array::{Array, Form};
use crate::dtype::DType;
use crate::refusal::{Result, require};
use crate::settings::Settings;

/// From a node's inputs to the bytes of its outputs.
pub type Kernel = Box<dyn Fn(&[Array<'_>]) -> Result<Vec<Vec<u8>>> + Send + Sync>;

/// Checks a node, and returns what computes it.
pub fn find(
    guid: &str,
    inputs: &[&Form],
    outputs: &[&Form],
    params: &[u8],
    settings: &Settings,
) -> Result<Kernel> {
    if settings.without.iter().any(|prefix| guid.starts_with(prefix)) {
        return Err(Status::Fail.mishap("this installation lacks the kernel"));
    }
    let node = Node { inputs, outputs, params };
    let split = guid.rsplit_once('_').and_then(|(stem, suffix)| Some((stem, DType::from_suffix(suffix)?)));
    let found = match split {
        None if guid == "gemm" => Some(product::gemm(node, settings)),
        None => movement::find(guid, node),
        Some(_) if !settings.has_vector_kernels => {
            return Err(Status::Fail.misuse("no vector kernel is loaded, since GC_KERNEL_PATH is not set"));
        }
        Some(("add_fwd", DType::I32)) if settings.saturates => Some(elementwise::saturating_add(node)),
        Some((stem, dtype)) => elementwise::find(stem, dtype, node)
            .or_else(|| lanes::find(stem, dtype, node))
            .or_else(|| norms::find(stem, dtype, node)),
    };
    let kernel = found.unwrap_or_else(|| Err(Status::Fail.misuse("no such kernel is known")))?;
    let is_arithmetic = split.map_or(guid == "gemm", |(stem, _)| subnormals::is_arithmetic(stem));
    Ok(match is_arithmetic && settings.card.flushes_subnormals {
        true => subnormals::flushing(kernel, outputs),
        false => kernel,
    })
}

/// A kernel with one output, which cannot fail.
fn single(compute: impl Fn(&[Array<'_>]) -> Vec<u8> + Send + Sync + 'static) -> Result<Kernel> {
    Ok(Box::new(move |inputs| Ok(vec![compute(inputs)])))
}

#[derive(Clone, Copy)]
struct Node<'a> {
    inputs: &'a [&'a Form],
    outputs: &'a [&'a Form],
    params: &'a [u8],
}

impl<'a> Node<'a> {
    fn operands<const I: usize, const O: usize>(self) -> Result<([&'a Form; I], [&'a Form; O])> {
        let operands = self.inputs.try_into().ok().zip(self.outputs.try_into().ok());
        operands.ok_or_else(|| Status::Fail.misuse(format!("it needs {I} inputs and {O} outputs")))
    }

    /// The parameter struct, which must have one of `sizes`.
    fn params(self, sizes: &[usize]) -> Result<Params<'a>> {
        let size = self.params.len();
        require!(sizes.contains(&size), "its parameters have {size} bytes, but must have one of {sizes:?}");
        Ok(Params(self.params))
    }

    fn no_params(self) -> Result {
        self.params(&[0]).map(drop)
    }
}

/// Fields by their offsets. One that a shorter version of the struct lacks is zero.
#[derive(Clone, Copy)]
struct Params<'a>(&'a [u8]);

impl Params<'_> {
    fn field<const N: usize>(self, offset: usize) -> [u8; N] {
        self.0.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }

    fn i32(self, offset: usize) -> i32 {
        i32::from_le_bytes(self.field(offset))
    }

    fn f32(self, offset: usize) -> f64 {
        f32::from_le_bytes(self.field(offset)).into()
    }

    fn size(self, offset: usize) -> usize {
        u64::from_le_bytes(self.field(offset)) as usize
    }

    fn bool(self, offset: usize) -> Result<bool> {
        let [byte] = self.field(offset);
        require!(byte <= 1, "the bool at offset {offset} of its parameters is {byte}");
        Ok(byte == 1)
    }

    /// A 32-bit field that names a dimension of `form`.
    fn axis(self, offset: usize, form: &Form) -> Result<usize> {
        let axis = self.i32(offset);
        require!((0..form.sizes.len() as i32).contains(&axis), "{form:?} has no axis {axis}");
        Ok(axis as usize)
    }
}

fn expect(role: &str, found: &Form, wanted: &Form) -> Result {
    require!(found == wanted, "its {role} is {found:?}, but must be {wanted:?}");
    Ok(())
}

/// Dimensions of size 1 repeat, and so do the slowest ones where `input` has fewer.
fn expect_repeats_to(input: &Form, output: &Form) -> Result {
    let fits = |(&from, &to): (&usize, &usize)| from == to || from == 1;
    let repeats = input.sizes.len() <= output.sizes.len() && input.sizes.iter().zip(&output.sizes).all(fits);
    require!(repeats, "{input:?} does not broadcast to {output:?}");
    Ok(())
}
