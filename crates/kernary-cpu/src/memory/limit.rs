//! How much memory this process can have.

use std::path::Path;

/// The memory that this process can have, where the system tells.
pub(crate) fn usable_bytes() -> Option<u64> {
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    let container = if cfg!(target_os = "linux") { cgroup_limit(read) } else { None };
    physical_bytes().into_iter().chain(container).min()
}

/// The tightest memory limit of our control groups and their ancestors, in either version of the hierarchy.
fn cgroup_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group| read(&Path::new(root).join(group).join(file))?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.min()
}

/// The size of the machine's memory, where the system tells.
fn physical_bytes() -> Option<u64> {
    #[cfg(any(target_os = "linux", target_os = "android", target_os = "macos", target_os = "freebsd"))]
    {
        // SAFETY: `sysconf` takes any name and touches no memory of ours.
        let query = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
        query(libc::_SC_PHYS_PAGES)?.checked_mul(query(libc::_SC_PAGESIZE)?)
    }
    #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "macos", target_os = "freebsd")))]
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_control_group_sets_the_limit() {
        let limit = |groups: &str| {
            let files = [
                ("/proc/self/cgroup", groups),
                ("/sys/fs/cgroup/pod/job/memory.max", "max\n"),
                ("/sys/fs/cgroup/pod/memory.max", "4096\n"),
                ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n"),
            ];
            cgroup_limit(|path| files.iter().find(|file| path == Path::new(file.0)).map(|file| file.1.into()))
        };
        assert_eq!(limit("0::/pod/job\n"), Some(4096));
        assert_eq!(limit("5:cpu:/pod\n4:memory:/seen/from/the/host\n0::/\n"), Some(8192));
        assert_eq!(limit("0::/\n"), None);
    }
}
