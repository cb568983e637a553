//! Temporary files and folders, which the command line removes when a signal ends it.

use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use super::lock;

/// What there is to remove. It is set only by the command line, so the library alone keeps no list.
static LISTED: OnceLock<Mutex<Vec<PathBuf>>> = OnceLock::new();

/// A temporary file or folder that removes itself when it is dropped, and is removed on a signal too.
pub(crate) struct Scratch<T> {
    item: T,
    // Dropped second, so that the path is listed for as long as it exists.
    _listing: Listing,
}

struct Listing(PathBuf);

impl Drop for Listing {
    fn drop(&mut self) {
        if let Some(listed) = LISTED.get() {
            lock(listed).retain(|path| *path != self.0);
        }
    }
}

impl<T: AsRef<Path>> Scratch<T> {
    pub fn new(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut listed = LISTED.get().map(lock);
        let item = create()?;
        let path = item.as_ref().to_owned();
        listed.iter_mut().for_each(|listed| listed.push(path.clone()));
        Ok(Self { item, _listing: Listing(path) })
    }

    /// Hands the item to what gives it a lasting name.
    pub fn finish<R>(self, keep: impl FnOnce(T) -> R) -> R {
        keep(self.item)
    }
}

impl<T> Deref for Scratch<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

/// From now on, an interrupt, a hang-up or a request to terminate removes all scratch before it ends the process.
#[cfg(feature = "cli")]
pub(crate) fn remove_on_signals() -> io::Result<()> {
    let wanted = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(|&signal| ends_the_process(signal));
    let mut signals = signal_hook::iterator::Signals::new(wanted)?;
    let listed = LISTED.get_or_init(Mutex::default);
    let watch = move || {
        let Some(signal) = signals.forever().next() else { return };
        // The lock is held to the end, so nothing new is made.
        let listed = lock(listed);
        for path in listed.iter() {
            _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
        }
        _ = signal_hook::low_level::emulate_default_handler(signal);
    };
    std::thread::Builder::new().name("signals".into()).spawn(watch).map(drop)
}

/// A signal that is ignored, as under `nohup`, or that has a handler, stays so.
#[cfg(feature = "cli")]
#[allow(unsafe_code)]
fn ends_the_process(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the present one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_DFL
    }
}
