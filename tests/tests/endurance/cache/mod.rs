//! The disk cache, as new processes find it. A worker fails unless its results are right.

mod confinement;
mod worker;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, io, thread};

use worker::Report;
pub use worker::{WORKER, work};

use crate::runner::{Fallible, Verdict};
use crate::subject;

const FIRST_RESULT_TARGET: Duration = Duration::from_millis(100);
/// A worker's kernels.
const ENTRIES: usize = 2;

/// The subfolder of a cache that the backend keeps its kernels in, if it keeps any.
fn subfolder() -> Option<&'static str> {
    ["cuda", "rocm", "hpu"].into_iter().find(|backend| subject::is_of(backend))
}

fn keeps_nothing() -> Fallible<Verdict> {
    Ok(Verdict::Skipped(format!("kernary keeps no kernels on disk for {}", subject::name())))
}

/// A folder for `KERNARY_CACHE_DIR`. It lies within the run's own, and goes with that.
struct Cache {
    root: PathBuf,
    folder: PathBuf,
}

impl Cache {
    fn named(name: &str) -> Fallible<Self> {
        let root = Path::new(&env::var_os("KERNARY_CACHE_DIR").ok_or("the runner names a cache")?).join(name);
        fs::create_dir_all(&root)?;
        Ok(Self { folder: root.join(subfolder().unwrap_or_default()), root })
    }

    /// The one that a single undisturbed worker leaves.
    fn model() -> Fallible<Self> {
        let model = Self::named("model")?;
        if !model.folder.exists() {
            assert_eq!(worker::run(&model.root)?.compiles, ENTRIES);
        }
        Ok(model)
    }

    fn warm(name: &str) -> Fallible<Self> {
        let (model, copy) = (Self::model()?, Self::named(name)?);
        fs::create_dir(&copy.folder)?;
        for name in model.names()? {
            fs::copy(model.folder.join(&name), copy.folder.join(name))?;
        }
        Ok(copy)
    }

    fn names(&self) -> io::Result<Vec<PathBuf>> {
        let names = fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.file_name().into()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn entries(&self) -> Fallible<[PathBuf; ENTRIES]> {
        let paths = Vec::from_iter(self.names()?.iter().map(|name| self.folder.join(name)));
        Ok(paths.try_into().map_err(|paths| format!("the cache holds {paths:?}"))?)
    }

    /// It holds the entries and nothing else, and they serve.
    fn assert_whole(&self) -> Fallible<()> {
        assert_eq!(self.names()?, Self::model()?.names()?);
        assert_eq!(worker::run(&self.root)?.compiles, 0, "in {}", self.root.display());
        Ok(())
    }
}

pub fn first_result() -> Fallible<Verdict> {
    let cache = Cache::named("model")?;
    let cold = worker::run(&cache.root)?;
    let warm = (0..3).map(|_| worker::run(&cache.root)).collect::<Fallible<Vec<_>>>()?;
    let mut times = Vec::from_iter(warm.iter().map(|report| report.first_result));
    times.sort();
    let mut figures =
        format!("{times:.1?} after `open` with a warm cache, {:.1?} with a cold one", cold.first_result);
    if subfolder().is_some() {
        assert_eq!(cold.compiles, ENTRIES);
        assert!(warm.iter().all(|report| report.compiles == 0), "a warm cache did not spare a compile");
        figures += "; nothing was compiled";
    } else if subject::is_of("wgpu") {
        figures += "; the cache is the driver's, so compiles are not counted";
    }
    if cold.is_emulated || subject::is_of("cpu") {
        figures += &format!("; only a GPU is held to {FIRST_RESULT_TARGET:?}");
    } else {
        assert!(times[times.len() / 2] <= FIRST_RESULT_TARGET, "{figures}");
    }
    Ok(Verdict::Held(figures))
}

pub fn eight_processes() -> Fallible<Verdict> {
    let Some(backend) = subfolder() else { return keeps_nothing() };
    if backend == "hpu" && !worker::run(&Cache::model()?.root)?.is_emulated {
        return Ok(Verdict::Skipped("Synapse gives a card to one process".into()));
    }
    let cache = Cache::named("raced")?;
    let compiles: usize = worker::race(&cache.root, 8)?.iter().map(|report| report.compiles).sum();
    cache.assert_whole()?;
    Ok(Verdict::Held(format!("{compiles} compiles left {ENTRIES} whole entries")))
}

/// Each spoils both entries.
type Damage = fn(&Path, &Path) -> Fallible<()>;

const DAMAGES: [(&str, Damage); 4] = [
    ("truncated and bit-flipped", |first, second| {
        File::options().write(true).open(first)?.set_len(fs::metadata(first)?.len() / 2)?;
        let mut bytes = fs::read(second)?;
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        Ok(fs::write(second, bytes)?)
    }),
    ("swapped", |first, second| {
        let bytes = fs::read(first)?;
        fs::rename(second, first)?;
        Ok(fs::write(second, bytes)?)
    }),
    ("empty and a folder", |first, second| {
        fs::write(first, "")?;
        Ok(fs::remove_file(second).and_then(|()| fs::create_dir(second))?)
    }),
    ("a dead link and a killed writer's part", |first, second| {
        fs::remove_file(first).and_then(|()| symlink("nowhere", first))?;
        let part = second.with_file_name(".tmpA1b2C3");
        fs::rename(second, &part)?;
        Ok(File::open(part)?.set_modified(SystemTime::now() - Duration::from_secs(86_400))?)
    }),
];

pub fn damaged() -> Fallible<Verdict> {
    let Some(backend) = subfolder() else { return keeps_nothing() };
    let repair = |(name, damage): (&str, Damage)| {
        let cache = Cache::warm(name)?;
        let [first, second] = cache.entries()?;
        damage(&first, &second)?;
        assert_eq!(worker::run(&cache.root)?.compiles, ENTRIES, "{name}");
        cache.assert_whole()
    };
    Cache::model()?;
    // A card takes long to open, but Synapse gives one to a single process.
    if backend == "hpu" {
        DAMAGES.into_iter().try_for_each(repair)?;
    } else {
        thread::scope(|scope| {
            let repairs = DAMAGES.map(|damage| scope.spawn(move || repair(damage)));
            repairs.into_iter().try_for_each(|repair| repair.join().expect("the entries are repaired"))
        })?;
    }

    let blocked = Cache::named("a file for the folder")?;
    fs::write(&blocked.folder, "the user's")?;
    assert_eq!(worker::run(&blocked.root)?.compiles, ENTRIES);
    assert_eq!(fs::read_to_string(&blocked.folder)?, "the user's");
    let repaired = DAMAGES.map(|(name, _)| name).join("; ");
    Ok(Verdict::Held(format!("repaired: {repaired}. A file in the folder's place is left alone")))
}

pub fn read_only() -> Fallible<Verdict> {
    let Some(_) = subfolder() else { return keeps_nothing() };
    let cache = Cache::warm("read-only")?;
    let entries = cache.entries()?;
    fs::write(&entries[0], "damaged")?;
    let set_mode = |mode| fs::set_permissions(&cache.folder, Permissions::from_mode(mode));
    set_mode(0o555)?;
    let mut touch = Command::new("touch");
    let is_writable =
        confinement::obey_modes(&mut touch).arg(cache.folder.join("probe")).stderr(Stdio::null()).status();
    let report = confinement::obey_modes(&mut worker::command(&cache.root)).spawn().map(Report::of);
    set_mode(0o755)?;
    if is_writable?.success() {
        return Ok(Verdict::Skipped("a folder cannot be made read-only here".into()));
    }
    assert_eq!(report??.compiles, 1);
    assert_eq!((cache.entries()?, fs::read(&entries[0])?), (entries, b"damaged".into()));
    Ok(Verdict::Held("the whole entry served, and the damaged one cost a compile".into()))
}

pub fn full_disk() -> Fallible<Verdict> {
    let Some(_) = subfolder() else { return keeps_nothing() };
    let cache = Cache::named("full")?;
    if let Err(error) = confinement::mount_small_disk(&cache.root) {
        return Ok(Verdict::Skipped(format!("this process cannot mount a disk of its own: {error}")));
    }
    let filler = cache.root.join("filler");
    let filled = fs::write(&filler, vec![0; 8 << 20]).map_err(|error| error.kind());
    assert_eq!(filled, Err(io::ErrorKind::StorageFull));
    assert_eq!(worker::run(&cache.root)?.compiles, ENTRIES);
    Report::of(worker::command(&cache.root).env(worker::CHECKED, "1").spawn()?)?;
    assert_eq!(cache.names()?, [""; 0].map(PathBuf::from));
    fs::remove_file(filler)?;
    worker::run(&cache.root)?;
    cache.assert_whole()?;
    Ok(Verdict::Held("nothing was left, and the cache filled once there was room".into()))
}

pub fn file_size_limit() -> Fallible<Verdict> {
    let Some(backend) = subfolder() else { return keeps_nothing() };
    if backend == "rocm" {
        return Ok(Verdict::Skipped(
            "the limit would stop the compiler, which writes files of its own".into(),
        ));
    }
    let cache = Cache::named("limited")?;
    fs::create_dir(&cache.folder)?;
    let report = Report::of(confinement::limit_file_size(&mut worker::command(&cache.root), 100).spawn()?)?;
    assert_eq!((report.compiles, cache.names()?), (ENTRIES, Vec::new()));
    Ok(Verdict::Held("writes that stopped part of the way left nothing".into()))
}
