//! A file that is read through a map, and that another program may change meanwhile.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

use crate::error::{Error, Result};

/// Some map has given zeros for pages that its file no longer has.
static HAS_LOST_PAGES: AtomicBool = AtomicBool::new(false);

pub struct MappedFile {
    map: Mmap,
    /// It stays the one that is mapped, if another file takes its name.
    file: Option<File>,
    path: PathBuf,
    version: (u64, Option<SystemTime>),
}

fn version(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let version = version(&file)?;
        // SAFETY: any bytes are valid values, and long work keeps no result without `check_unchanged`.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self { map, file: Some(file), path: path.to_owned(), version })
    }

    /// A stand-in of `length` for a file of which only the `start` has been downloaded. The rest is zeros, and takes no memory.
    pub fn hollow(start: &[u8], length: usize) -> io::Result<Self> {
        let mut map = MmapOptions::new().len(length.max(start.len())).no_reserve_swap().map_anon()?;
        map[..start.len()].copy_from_slice(start);
        Ok(Self { map: map.make_read_only()?, file: None, path: PathBuf::new(), version: (0, None) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Call it after reading, and before keeping what came of that.
    pub fn check_unchanged(&self) -> Result<()> {
        if self.file.as_ref().is_some_and(|file| version(file).is_ok_and(|now| now != self.version)) {
            let path = self.path.display();
            return Err(Error::Run(format!("{path} changed while it was in use. Put the original back.")));
        }
        Ok(())
    }
}

impl Deref for MappedFile {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.map
    }
}

/// Some bytes of a mapped file.
#[derive(Clone)]
pub struct Extent {
    map: Arc<MappedFile>,
    start: usize,
    length: usize,
}

impl Deref for Extent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.start..self.start + self.length]
    }
}

impl Extent {
    pub fn new(map: Arc<MappedFile>, start: usize, length: usize) -> Self {
        Self { map, start, length }
    }

    pub fn part(&self, start: usize, length: usize) -> Self {
        Self::new(self.map.clone(), self.start + start, length)
    }

    /// Its file, and where in that it starts.
    pub fn place(&self) -> (&Path, u64) {
        (&self.map.path, self.start as u64)
    }

    /// All of its file.
    pub fn file(&self) -> &[u8] {
        &self.map
    }

    /// Without a copy. If it `releases`, the pages are given up when it is dropped.
    pub fn lend(self, releases: bool) -> Bytes {
        Bytes::from_owner(Lent { extent: self, releases })
    }

    /// Gives up the pages, once the values live elsewhere. Windows trims them by itself.
    pub fn release(&self) {
        #[cfg(unix)]
        if self.map.file.is_some() {
            // The system maps the pages around each one that is read, so take the neighbours too.
            const AROUND: usize = 2 << 20;
            let first = self.start.saturating_sub(AROUND);
            let end = (self.start + self.length + AROUND).min(self.map.len());
            // SAFETY: the map is read-only and backed by its file, so a later read finds the same bytes.
            let _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, first, end - first) };
        }
    }
}

struct Lent {
    extent: Extent,
    releases: bool,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.extent
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if self.releases {
            self.extent.release();
        }
    }
}

pub(super) fn check_no_lost_pages() -> Result<()> {
    if HAS_LOST_PAGES.load(Ordering::Relaxed) {
        return Err(Error::Run("A file was cut short, or its disk was removed, while it was in use.".into()));
    }
    Ok(())
}

/// Reading past the end of a mapped file then gives zeros, and fails the next `Weights::check_unchanged`, where it would
/// kill the program. Windows lets nobody shorten a mapped file.
pub fn survive_truncation() {
    #[cfg(unix)]
    // SAFETY: a zeroed `sigaction` is valid, and the handler makes only system calls and stores to an atomic.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = fill_with_zeros as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}

#[cfg(unix)]
extern "C" fn fill_with_zeros(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the system gives a valid `info`. The page that is replaced could not be read, so nothing is lost with it.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let start = (*info).si_addr().map_addr(|address| address / page * page);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        if (*info).si_code == libc::BUS_ADRERR && libc::mmap(start, page, libc::PROT_READ, flags, -1, 0) == start {
            HAS_LOST_PAGES.store(true, Ordering::Relaxed);
        } else {
            // Any other fault comes again, and then ends the program.
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}
