//! Devices, contexts, green contexts and streams.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_uint};

use crate::{NOT_SUPPORTED, SUCCESS, Status, setting};

const MULTIPROCESSORS: u8 = 132;

/// A context. It is its own handle, and that of each of its streams.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub(crate) struct Context {
    pub device: u8,
    pub multiprocessors: u8,
    pub cluster_blocks: u8,
    is_green: bool,
    padding: [u8; 4],
}

thread_local!(static STACK: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) });

impl Context {
    /// Null if there is none.
    fn current() -> Self {
        STACK.with_borrow(|stack| stack.last().copied().unwrap_or_default())
    }

    /// The context of a stream. A default stream's is the current one.
    pub fn of(stream: Self) -> Self {
        if stream.multiprocessors == 0 { Self::current() } else { stream }
    }
}

/// `CUdevResource`, whose private part holds the context that it would make.
#[repr(C)]
struct Resource {
    context: Context,
    private: [u8; 88],
    multiprocessors: c_uint,
}

impl Resource {
    fn of(context: Context) -> Self {
        Self { context, private: [0; 88], multiprocessors: context.multiprocessors.into() }
    }
}

fn whole(device: c_int) -> Context {
    let cluster_blocks = setting("CLUSTER_BLOCKS", 8) as u8;
    Context { device: device as u8, multiprocessors: MULTIPROCESSORS, cluster_blocks, ..Context::default() }
}

always!(SUCCESS => cuInit cuDeviceGetName cuStreamSynchronize cuStreamDestroy_v2 cuStreamIsCapturing);
always!(SUCCESS => cuEventCreate cuEventRecord cuEventQuery cuEventSynchronize cuEventDestroy_v2);
always!(NOT_SUPPORTED => cuEventElapsedTime cuStreamBeginCapture_v2 cuStreamEndCapture);
always!(NOT_SUPPORTED => cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy cuGraphExecDestroy);

export! {
    fn cuDriverGetVersion(version: &mut c_int) { *version = 13000 }
    fn cuGetErrorString(_: Status, text: &mut *const c_char) { *text = c"the stand-in refuses".as_ptr() }
    fn cuDeviceGetCount(count: &mut c_int) { *count = 2 }
    fn cuDeviceGet(device: &mut c_int, ordinal: c_int) { *device = ordinal }
    fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, _: c_int) {
        const MULTIPROCESSOR_COUNT: c_int = 16;
        const CAPABILITY_MAJOR: c_int = 75;
        const CAPABILITY_MINOR: c_int = 76;
        const COOPERATIVE_LAUNCH: c_int = 95;
        const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
        const MEMORY_POOLS_SUPPORTED: c_int = 115;
        *value = match attribute {
            MULTIPROCESSOR_COUNT => MULTIPROCESSORS.into(),
            CAPABILITY_MAJOR => 9,
            CAPABILITY_MINOR => 0,
            COOPERATIVE_LAUNCH => setting("COOPERATIVE", 1),
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => 227 << 10,
            MEMORY_POOLS_SUPPORTED => 1,
            _ => return NOT_SUPPORTED,
        }
    }

    fn cuDevicePrimaryCtxRetain(context: &mut Context, device: c_int) { *context = whole(device) }
    fn cuCtxGetCurrent(context: &mut Context) { *context = Context::current() }
    fn cuCtxGetDevice(device: &mut c_int) { *device = Context::current().device.into() }
    fn cuCtxPushCurrent_v2(context: Context) { STACK.with_borrow_mut(|stack| stack.push(context)) }
    fn cuCtxPopCurrent_v2(context: &mut Context) { *context = STACK.with_borrow_mut(Vec::pop).unwrap_or_default() }
    fn cuStreamCreate(stream: &mut Context, _: c_uint) { *stream = Context::current() }

    fn cuDeviceGetDevResource(device: c_int, resource: &mut Resource, _: c_int) {
        *resource = Resource::of(whole(device))
    }
    fn cuDevSmResourceSplitByCount(
        part: &mut Resource, parts: &mut c_uint, all: &Resource, _: usize, flags: c_uint, count: c_uint,
    ) {
        const IGNORE_SM_COSCHEDULING: c_uint = 1;
        let group = if flags & IGNORE_SM_COSCHEDULING == 0 { 8 } else { 2 };
        let multiprocessors = (count as u8).next_multiple_of(group);
        (*part, *parts) = (Resource::of(Context { multiprocessors, cluster_blocks: group, ..all.context }), 1)
    }
    fn cuDevResourceGenerateDesc(description: &mut Context, part: &Resource, _: c_uint) { *description = part.context }
    fn cuGreenCtxCreate(green: &mut Context, description: Context, _: c_int, _: c_uint) {
        *green = Context { is_green: true, ..description }
    }
    fn cuCtxFromGreenCtx(context: &mut Context, green: Context) { *context = green }
    fn cuGreenCtxStreamCreate(stream: &mut Context, green: Context, _: c_uint, _: c_int) { *stream = green }
    fn cuGreenCtxGetDevResource(green: Context, resource: &mut Resource, _: c_int) { *resource = Resource::of(green) }
    fn cuStreamGetGreenCtx(stream: Context, green: &mut Context) {
        *green = Some(Context::of(stream)).filter(|context| context.is_green).unwrap_or_default()
    }
}
