//! rocBLAS's handle and its mixed-precision product.

use std::ffi::{c_char, c_int};

use super::{Out, call, describe, give};
use crate::float::Element;
use crate::runtime::{Handle, Runtime};
use crate::status::{Failure, Result, Status, refuse, require};
use crate::work::{Gemm, Matrix, Work};

const INVALID_HANDLE: Status = 1;
const NOT_IMPLEMENTED: Status = 2;
const INVALID_POINTER: Status = 3;
const INVALID_SIZE: Status = 4;
const INTERNAL_ERROR: Status = 6;
const INVALID_VALUE: Status = 11;

#[derive(Clone, Copy)]
pub(crate) struct Blas {
    device: usize,
    stream: Handle,
    /// An address and a size, or zeros if rocBLAS is to allocate its own.
    workspace: (usize, usize),
    allows_atomics: bool,
}

fn find(runtime: &mut Runtime, handle: Handle) -> Result<&mut Blas> {
    runtime.blas.get(handle).map_err(|failure| failure.renumbered(INVALID_HANDLE))
}

/// What rocBLAS makes of a failure of HIP's.
fn internal(failure: Failure) -> Failure {
    failure.renumbered(INTERNAL_ERROR)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_status_to_string(status: Status) -> *const c_char {
    describe(status)
}

/// There are no kernels to load, so this is only counted.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_initialize() {
    call("rocblas_initialize", |runtime| runtime.forbid_in_capture(None));
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_create_handle(handle: Out<Handle>) -> Status {
    call("rocblas_create_handle", |runtime| {
        let device = runtime.forbid_in_capture(None).and(runtime.current_device()).map_err(internal)?;
        give(handle, || {
            Ok(runtime.blas.add(Blas { device, stream: 0, workspace: (0, 0), allows_atomics: true }))
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_destroy_handle(handle: Handle) -> Status {
    call("rocblas_destroy_handle", |runtime| {
        runtime.blas.remove(handle).map(drop).map_err(|failure| failure.renumbered(INVALID_HANDLE))
    })
}

/// rocBLAS asks whether the handle's old stream is capturing, which in ROCm 7 reads a destroyed one's freed memory.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_set_stream(handle: Handle, stream: Handle) -> Status {
    call("rocblas_set_stream", |runtime| {
        for stream in [find(runtime, handle)?.stream, stream] {
            runtime.stream(stream).map_err(|failure| failure.renumbered(INVALID_VALUE))?;
        }
        find(runtime, handle).map(|blas| blas.stream = stream)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_set_workspace(handle: Handle, address: usize, bytes: usize) -> Status {
    let workspace = if address == 0 { (0, 0) } else { (address, bytes) };
    call("rocblas_set_workspace", |runtime| find(runtime, handle).map(|blas| blas.workspace = workspace))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_set_pointer_mode(handle: Handle, mode: c_int) -> Status {
    call("rocblas_set_pointer_mode", |runtime| {
        find(runtime, handle)?;
        require!(mode == 0, NOT_IMPLEMENTED, "the stand-in takes scalars from the host only");
        Ok(())
    })
}

/// The stand-in's sums have a fixed order in either mode.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_set_atomics_mode(handle: Handle, mode: c_int) -> Status {
    call("rocblas_set_atomics_mode", |runtime| {
        require!(mode == 0 || mode == 1, INVALID_VALUE, "there is no atomics mode {mode}");
        find(runtime, handle).map(|blas| blas.allows_atomics = mode == 1)
    })
}

fn element(datatype: c_int) -> Result<Element> {
    match datatype {
        150 => Ok(Element::F16),
        151 => Ok(Element::F32),
        168 => Ok(Element::Bf16),
        _ => refuse!(NOT_IMPLEMENTED, "the stand-in lacks datatype {datatype}"),
    }
}

fn is_transposed(operation: c_int) -> Result<bool> {
    require!((111..=113).contains(&operation), INVALID_VALUE, "there is no operation {operation}");
    Ok(operation != 111)
}

/// A matrix of `shape` that is stored by columns, or if `by_rows` the other way.
fn matrix(
    address: usize,
    datatype: c_int,
    leading: c_int,
    shape: [c_int; 2],
    by_rows: bool,
) -> Result<Matrix> {
    let is_valid = shape[0] >= 0 && shape[1] >= 0 && leading >= shape[usize::from(by_rows)];
    require!(is_valid, INVALID_SIZE, "a matrix of {shape:?} has a leading dimension of {leading}");
    let strides = if by_rows { [leading as usize, 1] } else { [1, leading as usize] };
    Ok(Matrix { address, element: element(datatype)?, shape: shape.map(|extent| extent as usize), strides })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn rocblas_gemm_ex(
    handle: Handle,
    a_operation: c_int,
    b_operation: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: Option<&f32>,
    a: usize,
    a_type: c_int,
    a_leading: c_int,
    b: usize,
    b_type: c_int,
    b_leading: c_int,
    beta: Option<&f32>,
    c: usize,
    c_type: c_int,
    c_leading: c_int,
    d: usize,
    d_type: c_int,
    d_leading: c_int,
    compute_type: c_int,
    algorithm: c_int,
    solution: i32,
    flags: u32,
) -> Status {
    call("rocblas_gemm_ex", |runtime| {
        let Blas { device, stream, workspace, allows_atomics } = *find(runtime, handle)?;
        let prefers_hipblaslt = runtime.devices[device].chip.prefers_hipblaslt();
        require!(
            allows_atomics || !runtime.settings.uses_hipblaslt.unwrap_or(prefers_hipblaslt),
            INTERNAL_ERROR,
            "the product would go to hipBLASLt, which is not told that atomics are off"
        );
        let mut a = matrix(a, a_type, a_leading, [m, k], is_transposed(a_operation)?)?;
        let mut b = matrix(b, b_type, b_leading, [n, k], !is_transposed(b_operation)?)?;
        let mut c = matrix(c, c_type, c_leading, [m, n], false)?;
        let d = matrix(d, d_type, d_leading, [m, n], false)?;
        require!(
            c.address != d.address || c_leading == d_leading,
            INVALID_SIZE,
            "C is D, but has other strides"
        );
        let types @ [input, _, output, ..] =
            [a.element, b.element, c.element, d.element, element(compute_type)?];
        let is_offered =
            types == [input, input, output, output, Element::F32] && [input, Element::F32].contains(&output);
        require!(is_offered, NOT_IMPLEMENTED, "there is no product of the types {types:?}");
        require!(
            (algorithm, solution, flags) == (0, 0, 0),
            NOT_IMPLEMENTED,
            "the stand-in has one algorithm"
        );
        if m == 0 || n == 0 {
            return Ok(());
        }
        let (Some(&alpha), Some(&beta)) = (alpha, beta) else { refuse!(INVALID_POINTER, "a scalar is null") };
        // As in every BLAS, a factor of zero leaves its matrices unread, so their NaNs do not spread.
        if alpha == 0.0 {
            (a.shape[1], b.shape[1]) = (0, 0);
        }
        if beta == 0.0 {
            c.shape = [0, 0];
        }
        let flushes = input != Element::F32 && runtime.devices[device].chip.flushes_matrix_subnormals();
        submit(runtime, device, stream, Gemm { alpha, beta, a, b, c, d, workspace, flushes })
            .map_err(internal)
    })
}

fn submit(runtime: &mut Runtime, device: usize, stream: Handle, gemm: Gemm) -> Result {
    runtime.require_current(device, "rocBLAS handle")?;
    let device = runtime.stream(stream)?.device;
    runtime.require_current(device, "stream")?;
    if gemm.workspace.1 == 0 {
        runtime.forbid_in_capture(Some(stream))?;
    }
    runtime.enqueue(stream, Work::Gemm(gemm))
}
