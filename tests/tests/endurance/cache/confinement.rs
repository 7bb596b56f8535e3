//! Making writes fail, for this process or a child alone.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io, ptr};

const CAP_DAC_OVERRIDE: libc::c_ulong = 1;

fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Mounts 4 MiB at `folder`, seen only by this process, which must have one thread, and its children.
pub fn mount_small_disk(folder: &Path) -> io::Result<()> {
    let (folder, none) = (CString::new(folder.as_os_str().as_bytes())?, ptr::null());
    // SAFETY: each pointer is to a C string, or null where the call ignores it.
    unsafe {
        let (user, group) = (libc::geteuid(), libc::getegid());
        if check(libc::unshare(libc::CLONE_NEWNS)).is_err() {
            check(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS))?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
            fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
        }
        check(libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, none.cast()))?;
        check(libc::mount(
            c"tmpfs".as_ptr(),
            folder.as_ptr(),
            c"tmpfs".as_ptr(),
            0,
            c"size=4m".as_ptr().cast(),
        ))
    }
}

/// A write past `bytes` fails, after a short one up to there.
pub fn limit_file_size(command: &mut Command, bytes: u64) -> &mut Command {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: both calls are safe between a fork and an exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            check(libc::setrlimit(libc::RLIMIT_FSIZE, &limit))
        })
    }
}

/// Takes away root's right to ignore the modes of files. For any other user it fails, and is not needed.
pub fn obey_modes(command: &mut Command) -> &mut Command {
    // SAFETY: the call is safe between a fork and an exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_DAC_OVERRIDE);
            Ok(())
        })
    }
}
