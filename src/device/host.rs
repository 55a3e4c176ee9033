//! Tensors in the host's memory.

use std::alloc::{self, Layout};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::NonNull;

use memmap2::MmapMut;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::{DType, Description};
use crate::config::Backend;

/// Enough for every stored type, and small enough for the allocator to hand out untouched pages.
const ALIGNMENT: usize = 16;
const HEADROOM: usize = 64 << 20;

pub(super) fn describe() -> Description {
    let parts = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(parts.with_cpu(CpuRefreshKind::nothing()));
    let limit = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Description {
        backend: Backend::Cpu,
        index: 0,
        name: system.cpus().first().map_or("processor", |cpu| cpu.brand().trim()).to_owned(),
        driver: format!("{} threads", rayon::current_num_threads()),
        software: false,
        is_integrated: true,
        memory_bytes: system.total_memory(),
        // On macOS, `available_memory` takes compressed pages from those that are free, and may then be 0.
        free_bytes: system.total_memory().saturating_sub(system.used_memory()).min(limit.unwrap_or(u64::MAX)),
        max_buffer_bytes: system.total_memory(),
        shared_memory_bytes: None,
        dtypes: vec![DType::F32, DType::F16, DType::BF16],
    }
}

pub fn has_bf16_dot_products() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

pub(super) fn has_avx2() -> bool {
    #[cfg(target_arch = "x86_64")]
    return pulp::x86::V3::is_available();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Zeroed bytes that several threads may write at once, each in its own part.
pub(super) struct HostBuffer {
    start: NonNull<u8>,
    layout: Layout,
    /// If it lies in a file.
    map: Option<MmapMut>,
}

impl HostBuffer {
    pub fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let buffer =
            NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).map(|start| Self { start, layout, map: None })?;
        // An ordinary allocation that fails aborts the program, so a large buffer must leave room for those.
        let has_room = || std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(HEADROOM).is_ok();
        (bytes < HEADROOM / 64 || has_room()).then_some(buffer)
    }

    /// In a file in `folder`, which has no name and so goes when the program ends.
    pub fn mapped(bytes: usize, folder: &Path) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok()?;
        let file = tempfile::tempfile_in(folder).ok()?;
        // A write to a page that the disk has no room for would end the program.
        fs4::FileExt::allocate(&file, bytes as u64).ok()?;
        // SAFETY: no other program can open the file.
        let mut map = unsafe { MmapMut::map_mut(&file) }.ok()?;
        Some(Self { start: NonNull::new(map.as_mut_ptr())?, layout, map: Some(map) })
    }

    /// `start`, `pitch` and `columns` count values.
    pub fn view(&self, dtype: DType, start: usize, pitch: usize, rows: usize, columns: usize) -> HostView<'_> {
        assert!(rows == 0 || (start + (rows - 1) * pitch + columns) * dtype.size() <= self.layout.size());
        let start = self.start.as_ptr().wrapping_add(start * dtype.size());
        HostView { start, pitch, rows, columns, dtype, buffer: PhantomData }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if self.map.is_none() {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
        }
    }
}

/// A tensor as the threads of one CPU kernel see it.
#[derive(Clone, Copy)]
pub struct HostView<'a> {
    start: *mut u8,
    pitch: usize,
    pub rows: usize,
    pub columns: usize,
    pub dtype: DType,
    buffer: PhantomData<&'a HostBuffer>,
}

// SAFETY: threads can only read through a view, unless they take on the duty of `bytes_mut`.
unsafe impl Send for HostView<'_> {}
// SAFETY: as above.
unsafe impl Sync for HostView<'_> {}

impl<'a> HostView<'a> {
    #[inline(always)]
    fn span(&self, row: usize, column: usize, count: usize) -> *mut [u8] {
        assert!(row < self.rows && column + count <= self.columns);
        let size = self.dtype.size();
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add((row * self.pitch + column) * size), count * size)
    }

    #[inline(always)]
    pub fn bytes(&self, row: usize, column: usize, count: usize) -> &'a [u8] {
        // SAFETY: the span is inside the buffer, and writers promise not to overlap readers.
        unsafe { &*self.span(row, column, count) }
    }

    /// The same bytes, with each two 16-bit values as one of 32 bits.
    pub fn as_pairs(&self) -> Self {
        Self { pitch: self.pitch / 2, columns: self.columns / 2, dtype: DType::F32, ..*self }
    }

    /// A whole row, as it is stored.
    #[inline(always)]
    pub fn row<T: bytemuck::Pod>(&self, row: usize) -> &'a [T] {
        bytemuck::cast_slice(self.bytes(row, 0, self.columns))
    }

    /// # Safety
    /// Nothing else may read or write these values while the slice lives.
    #[inline(always)]
    pub unsafe fn bytes_mut(&self, row: usize, column: usize, count: usize) -> &'a mut [u8] {
        // SAFETY: the span is inside the buffer, and the caller has it alone.
        unsafe { &mut *self.span(row, column, count) }
    }

    /// Those of a view with no gaps.
    ///
    /// # Safety
    /// As for `bytes_mut`.
    pub unsafe fn all_bytes_mut(&self) -> &'a mut [u8] {
        assert!(self.pitch == self.columns);
        // SAFETY: the view is inside the buffer, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.rows * self.columns * self.dtype.size()) }
    }

    #[inline(always)]
    pub fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        self.dtype.decode(self.bytes(row, column, values.len()), values);
    }

    /// Asks for values that will be read soon. They need not exist.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize, count: usize) {
        let first = self.start.wrapping_add((row * self.pitch + column) * self.dtype.size());
        for _line in (0..count * self.dtype.size()).step_by(64).map(|offset| first.wrapping_add(offset)) {
            // SAFETY: a prefetch never faults, and every x86-64 processor has it.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
            }
        }
    }

    /// # Safety
    /// No other thread may read or write these values meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, values: &[f32]) {
        // SAFETY: the caller has these values alone.
        self.dtype.encode(values, unsafe { self.bytes_mut(row, column, values.len()) });
    }
}
