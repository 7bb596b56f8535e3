//! Green contexts, as a framework makes them. They need CUDA 12.5.

use std::ffi::{c_int, c_uint};

use kernary_core::backend::{Library, Stream};
use kernary_core::{Result, c_functions};

/// Room for a `CUdevResource`.
type Resource = [u64; 64];

c_functions!(Driver {
    fn cuDeviceGetDevResource(c_int, *mut Resource, c_int) -> c_int;
    fn cuDevSmResourceSplitByCount(*mut Resource, *mut c_uint, *const Resource, usize, c_uint, c_uint) -> c_int;
    fn cuDevResourceGenerateDesc(*mut u64, *const Resource, c_uint) -> c_int;
    fn cuGreenCtxCreate(*mut u64, u64, c_int, c_uint) -> c_int;
    fn cuGreenCtxStreamCreate(*mut u64, u64, c_uint, c_int) -> c_int;
    fn cuCtxFromGreenCtx(*mut u64, u64) -> c_int;
    fn cuCtxPushCurrent_v2(u64) -> c_int;
    fn cuCtxPopCurrent_v2(*mut u64) -> c_int;
    fn cuStreamSynchronize(u64) -> c_int;
});

pub fn driver_library() -> Library {
    // SAFETY: the driver is loaded already.
    unsafe { Library::open("libcuda.so.1".as_ref()) }.unwrap()
}

/// A part of `cuda:0`, which is never given back.
pub struct Green {
    driver: Driver,
    context: u64,
    pub stream: Stream,
}

impl Green {
    /// Eight multiprocessors of one group, as the driver splits a card by default.
    pub fn one_group() -> Self {
        Self::new(8, 0)
    }

    /// Two multiprocessors, which have no room for a large cluster.
    pub fn one_pair() -> Self {
        const IGNORE_SM_COSCHEDULING: c_uint = 1;
        Self::new(2, IGNORE_SM_COSCHEDULING)
    }

    fn new(multiprocessors: c_uint, flags: c_uint) -> Self {
        const TYPE_SM: c_int = 1;
        const DEFAULT_STREAM: c_uint = 1;
        const NON_BLOCKING: c_uint = 1;
        let driver = Driver::load(&driver_library()).unwrap();
        let ([mut all, mut part], mut parts) = ([[0; 64]; 2], 1);
        let [mut description, mut green, mut context, mut stream] = [0; 4];
        // SAFETY: each call writes what it is given room for, and reads what an earlier one wrote.
        unsafe {
            assert_eq!((driver.cuDeviceGetDevResource)(0, &mut all, TYPE_SM), 0);
            assert_eq!(
                (driver.cuDevSmResourceSplitByCount)(&mut part, &mut parts, &all, 0, flags, multiprocessors),
                0
            );
            assert_eq!((driver.cuDevResourceGenerateDesc)(&mut description, &part, 1), 0);
            assert_eq!((driver.cuGreenCtxCreate)(&mut green, description, 0, DEFAULT_STREAM), 0);
            assert_eq!((driver.cuCtxFromGreenCtx)(&mut context, green), 0);
            assert_eq!((driver.cuGreenCtxStreamCreate)(&mut stream, green, NON_BLOCKING, 0), 0);
        }
        Self { driver, context, stream: Stream::Raw(stream) }
    }

    /// The same part, by the default stream.
    pub fn with_default_stream(self) -> Self {
        Self { stream: Stream::Raw(0), ..self }
    }

    /// Calls `launch` with the context current, and waits for the stream.
    pub fn run(&self, launch: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        let Stream::Raw(stream) = self.stream else { unreachable!() };
        // SAFETY: the context and the stream are live.
        unsafe {
            assert_eq!((self.driver.cuCtxPushCurrent_v2)(self.context), 0);
            let launched = launch(self.stream);
            assert_eq!((self.driver.cuStreamSynchronize)(stream), 0);
            assert_eq!((self.driver.cuCtxPopCurrent_v2)(&mut 0), 0);
            launched
        }
    }
}
