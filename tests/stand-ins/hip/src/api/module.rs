//! Loading and launching kernels.

use std::ffi::{c_char, c_uint};
use std::sync::Arc;

use super::{Out, call, give, string};
use crate::machine::{Extents, Function, Launch, MAX_THREADS};
use crate::module::{Kernel, Module};
use crate::runtime::{Handle, LoadedModule};
use crate::status::*;
use crate::work::Work;

/// Along y and z. Along x, only the number of threads is limited.
const MAX_GRID_HEIGHT: u32 = 65536;
/// What CUDA has always allowed. HIP documents no limit, so nothing more can be counted on.
const MAX_PARAMS_BYTES: usize = 4096;

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipModuleLoadData(handle: Out<Handle>, image: *const u8) -> Status {
    call("hipModuleLoadData", |runtime| {
        require!(!image.is_null(), INVALID_VALUE, "the image is null");
        // SAFETY: the caller passes a whole image.
        let (device, module) = (runtime.current_device()?, Arc::new(unsafe { Module::parse_at(image) }?));
        let (built, present) = (&module.chip.name, &runtime.devices[device].chip.name);
        require!(
            built == present,
            NO_BINARY_FOR_GPU,
            "the image is for {built}, but the device is {present}"
        );
        give(handle, || {
            let function =
                |index| runtime.functions.add(Arc::new(Function::new(Arc::clone(&module), index, device)));
            let functions = (0..module.kernels.len()).map(function).collect();
            Ok(runtime.modules.add(LoadedModule { device, module, functions }))
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipModuleUnload(module: Handle) -> Status {
    call("hipModuleUnload", |runtime| {
        let LoadedModule { functions, .. } = runtime.modules.remove(module)?;
        functions.into_iter().try_for_each(|function| runtime.functions.remove(function).map(drop))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    call("hipModuleGetFunction", |runtime| {
        // SAFETY: the caller passes a C string.
        let (name, loaded) = (unsafe { string(name) }?, runtime.modules.get(module)?);
        let Some(index) = loaded.module.kernels.iter().position(|kernel| kernel.name == name) else {
            refuse!(NOT_FOUND, "the module has no kernel `{name}`");
        };
        let (device, found) = (loaded.device, loaded.functions[index]);
        runtime.require_current(device, "module")?;
        give(function, || Ok(found))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipModuleLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const usize,
) -> Status {
    call("hipModuleLaunchKernel", |runtime| {
        let (function, device) =
            (Arc::clone(runtime.functions.get(function)?), runtime.stream(stream)?.device);
        runtime.require_current(function.device, "kernel")?;
        runtime.require_current(device, "stream")?;
        let launch = Launch {
            // SAFETY: the caller passes the kernel's argument in one of HIP's two ways.
            params: unsafe { copy_params(function.module.params_bytes, arguments, extra) }?,
            function,
            grid: Extents([grid_x, grid_y, grid_z]),
            block: Extents([block_x, block_y, block_z]),
            dynamic_shared_bytes: dynamic_shared_bytes as usize,
        };
        check_limits(&launch)?;
        runtime.enqueue(stream, Work::Launch(Arc::new(launch)))
    })
}

fn check_limits(launch: &Launch) -> Result {
    let (Extents(grid), Extents(block), threads) = (launch.grid, launch.block, launch.block.count());
    let Kernel { name, max_threads, static_shared_bytes, .. } = launch.function.kernel();
    require!(threads > 0 && !grid.contains(&0), INVALID_VALUE, "{grid:?} blocks of {block:?} are no threads");
    require!(
        threads <= MAX_THREADS,
        INVALID_CONFIGURATION,
        "a block has {threads} threads, over {MAX_THREADS}"
    );
    require!(
        threads <= *max_threads,
        LAUNCH_FAILURE,
        "{name} is bounded to {max_threads} threads, not {threads}"
    );
    let fits = grid.iter().zip(block).all(|(blocks, threads)| blocks.checked_mul(threads).is_some());
    require!(
        fits,
        INVALID_CONFIGURATION,
        "{grid:?} blocks of {block:?} are 2³² threads or more along an axis"
    );
    require!(
        grid[1].max(grid[2]) <= MAX_GRID_HEIGHT,
        INVALID_CONFIGURATION,
        "a grid of {grid:?} is too high"
    );
    let (shared, limit) =
        (static_shared_bytes + launch.dynamic_shared_bytes, launch.function.module.chip.shared_bytes());
    require!(
        shared <= limit,
        INVALID_VALUE,
        "{name} would have {shared} bytes of shared memory, over {limit}"
    );
    Ok(())
}

/// # Safety
/// `arguments` must be null or point to the address of the parameters, and `extra` be null or a list that
/// ends with HIP_LAUNCH_PARAM_END.
unsafe fn copy_params(bytes: usize, arguments: *const *const u8, extra: *const usize) -> Result<Vec<u128>> {
    /// HIP_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END, with their places in the list.
    const KEYS: [(usize, usize); 3] = [(0, 1), (2, 2), (4, 3)];

    require!(
        bytes <= MAX_PARAMS_BYTES,
        INVALID_VALUE,
        "{bytes} bytes of parameters are over {MAX_PARAMS_BYTES}"
    );
    require!(
        arguments.is_null() != extra.is_null(),
        INVALID_VALUE,
        "one of kernelParams and extra must be set"
    );
    let mut params = vec![0; bytes.div_ceil(size_of::<u128>())];
    // SAFETY: the caller vouches for the lists, and no entry is read before the key that promises it.
    unsafe {
        let from = if extra.is_null() {
            *arguments
        } else {
            require!(
                KEYS.iter().all(|&(at, key)| *extra.add(at) == key),
                INVALID_VALUE,
                "extra is malformed"
            );
            let given = (*extra.add(3) as *const usize).as_ref().copied().unwrap_or(0);
            require!(
                given == bytes,
                INVALID_VALUE,
                "the kernel takes {bytes} bytes of parameters, not {given}"
            );
            *extra.add(1) as *const u8
        };
        require!(!from.is_null(), INVALID_VALUE, "the parameters are null");
        from.copy_to(params.as_mut_ptr().cast(), bytes);
    }
    Ok(params)
}
