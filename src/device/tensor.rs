//! The one shape of data on a device: a matrix, row by row.
//!
//! An image is a row for each pixel and a text a row for each token, sample after sample. Widths
//! are multiples of four, so that kernels can always move four values at once.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use cubecl::bytes::{AllocationProperty, Bytes};
use cubecl::server::Handle;
use rayon::prelude::*;

use super::arena::{ALIGNMENT, Slot};
use super::awaited;
use super::host::{HostBuffer, HostView};
use super::{DType, Device, Engine, gpu};
use crate::error::Result;

/// Of fp32. A kernel may read this much of any buffer that it is given.
const QUAD_BYTES: usize = 16;

fn part_of(handle: &Handle, start: usize, bytes: usize) -> Handle {
    let after = handle.size_in_used() - (start + bytes) as u64;
    handle.clone().offset_start(start as u64).offset_end(after)
}

enum Memory {
    Host(HostBuffer),
    Gpu(Handle),
    None,
}

struct Storage {
    memory: Memory,
    bytes: usize,
    slot: Option<Slot>,
    device: Device,
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.device.meter().freed(self.bytes);
        if let Some((arena, slot)) = self.device.0.arena.as_ref().zip(self.slot) {
            arena.borrow_mut().free(slot);
        }
    }
}

/// A view of shared storage. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct Tensor {
    storage: Rc<Storage>,
    dtype: DType,
    start: usize,
    pitch: usize,
    rows: usize,
    columns: usize,
}

impl Device {
    /// A tensor for a kernel to fill.
    pub fn empty(&self, rows: usize, columns: usize, dtype: DType) -> Tensor {
        assert!(columns.is_multiple_of(4), "a tensor {columns} wide");
        let bytes = rows * columns * dtype.size();
        let (memory, slot) = self.allocate(bytes);
        self.meter().allocated(bytes);
        let storage = Rc::new(Storage { memory, bytes, slot, device: self.clone() });
        Tensor { storage, dtype, start: 0, pitch: columns, rows, columns }
    }

    fn allocate(&self, bytes: usize) -> (Memory, Option<Slot>) {
        let gpu = match self.engine() {
            Engine::Cpu => return (self.host_buffer(bytes).map_or(Memory::None, Memory::Host), None),
            Engine::Gpu(gpu) => Some(gpu),
            Engine::Meta => None,
        };
        let Some(mut arena) = self.0.arena.as_ref().map(RefCell::borrow_mut) else { return (Memory::None, None) };
        let (slot, page) = arena.allocate(bytes as u64, |bytes| gpu.map(|gpu| gpu.buffer(bytes)));
        let own = page.as_ref().map(|page| part_of(page, slot.start as usize, bytes.max(QUAD_BYTES)));
        (own.map_or(Memory::None, Memory::Gpu), Some(slot))
    }

    /// A tensor whose bytes start as zeros and are then written by `fill`, which the meta device skips.
    pub fn filled(&self, rows: usize, columns: usize, dtype: DType, fill: impl FnOnce(&mut [u8])) -> Tensor {
        let tensor = self.empty(rows, columns, dtype);
        match (&tensor.storage.memory, self.engine()) {
            // SAFETY: nothing else has seen the tensor.
            (Memory::Host(_), _) => fill(unsafe { tensor.host().all_bytes_mut() }),
            (Memory::Gpu(_), Engine::Gpu(gpu)) if tensor.bytes() > 0 => {
                let mut words = vec![0_u32; tensor.bytes() / 4];
                fill(bytemuck::cast_slice_mut(&mut words));
                awaited(|| gpu.client.write(&tensor.binding().0, Bytes::from_elems(words)));
            }
            _ => {}
        }
        tensor
    }

    pub fn zeros(&self, rows: usize, columns: usize, dtype: DType) -> Tensor {
        self.filled(rows, columns, dtype, |_| {})
    }

    pub fn upload(&self, values: &[f32], columns: usize, dtype: DType) -> Tensor {
        self.filled(values.len() / columns, columns, dtype, |bytes| dtype.encode(values, bytes))
    }

    /// The values of several tensors, in one trip to the device. The meta device gives none.
    pub fn read(&self, tensors: &[&Tensor]) -> Result<Vec<Vec<f32>>> {
        self.meter().read_backs.update(|count| count + 1);
        self.meter().deferred.take().map_or(Ok(()), Err)?;
        match self.engine() {
            Engine::Cpu => {
                self.meter().check_allocations()?;
                Ok(tensors
                    .iter()
                    .map(|tensor| tensor.gather(|row, values| tensor.host().read(row, 0, values)))
                    .collect())
            }
            Engine::Gpu(gpu) => {
                let (handles, starts): (_, Vec<_>) = tensors.iter().map(|tensor| tensor.binding()).unzip();
                let buffers = gpu.wait_for(self.meter(), || gpu.client.read(handles)).map_err(gpu::failure)?;
                let each = tensors.iter().zip(&buffers).zip(starts);
                Ok(each.map(|((tensor, bytes), start)| tensor.decode(bytes, start)).collect())
            }
            Engine::Meta => Ok(vec![Vec::new(); tensors.len()]),
        }
    }

    fn host_buffer(&self, bytes: usize) -> Option<HostBuffer> {
        const LEAST_MAPPED: usize = 1 << 16;
        let buffer = match self.0.folder.get() {
            _ if self.meter().is_exhausted() => None,
            Some(folder) if bytes >= LEAST_MAPPED => HostBuffer::mapped(bytes, folder),
            _ => HostBuffer::new(bytes),
        };
        if buffer.is_none() && !self.meter().is_exhausted() {
            self.meter().refused(bytes);
        }
        buffer
    }
}

impl Tensor {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// The values from one row to the next.
    pub fn pitch(&self) -> usize {
        self.pitch
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.columns * self.dtype.size()
    }

    /// Whether it starts its storage, and has no gaps between its rows.
    pub fn is_whole(&self) -> bool {
        self.start == 0 && self.pitch == self.columns
    }

    /// How many values after its own start `later` starts, if that is in the same storage.
    pub fn distance_to(&self, later: &Self) -> Option<usize> {
        later.start.checked_sub(self.start).filter(|_| Rc::ptr_eq(&self.storage, &later.storage))
    }

    pub fn is_same_view(&self, other: &Self) -> bool {
        let outline = |own: &Self| (own.pitch, own.rows, own.columns, own.dtype);
        self.distance_to(other) == Some(0) && outline(self) == outline(other)
    }

    /// The values from its first to its last.
    fn span(&self) -> usize {
        if self.rows == 0 { 0 } else { (self.rows - 1) * self.pitch + self.columns }
    }

    fn checked(self) -> Self {
        assert!((self.start + self.span()) * self.dtype.size() <= self.storage.bytes && self.columns.is_multiple_of(4));
        self
    }

    /// Its first row and those that lie `spacing` values after each other in its storage, `rows` in all.
    pub fn spaced(&self, rows: usize, spacing: usize) -> Self {
        Self { rows, pitch: spacing, ..self.clone() }.checked()
    }

    /// Another tensor in its storage, from byte `start` on.
    pub(super) fn reinterpreted(&self, start: usize, rows: usize, columns: usize, dtype: DType) -> Self {
        Self { storage: self.storage.clone(), dtype, start: start / dtype.size(), pitch: columns, rows, columns }
            .checked()
    }

    /// Whether a kernel may overwrite it without another view noticing.
    pub fn is_unshared(&self) -> bool {
        Rc::strong_count(&self.storage) == 1
    }

    pub fn empty_like(&self) -> Self {
        self.device().empty(self.rows, self.columns, self.dtype)
    }

    pub fn slice_rows(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        Self { start: self.start + range.start * self.pitch, rows: range.len(), ..self.clone() }
    }

    pub fn slice_columns(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.columns && (range.start | range.end).is_multiple_of(4));
        Self { start: self.start + range.start, columns: range.len(), ..self.clone() }
    }

    /// The first row, `rows` times.
    pub fn repeat_row(&self, rows: usize) -> Self {
        Self { rows, pitch: 0, ..self.clone() }
    }

    pub fn flattened(&self) -> Self {
        self.reshape(self.rows * self.columns)
    }

    /// The same values in rows of another width.
    pub fn reshape(&self, columns: usize) -> Self {
        let count = self.rows * self.columns;
        assert!(
            (self.rows == 1 || self.pitch == self.columns)
                && count.is_multiple_of(columns)
                && columns.is_multiple_of(4)
        );
        Self { rows: count / columns, columns, pitch: columns, ..self.clone() }
    }

    /// Replaces the bits of a whole fp32 tensor. The meta device does not ask for them.
    pub fn overwrite(&self, values: impl FnOnce() -> Vec<f32>) {
        match (&self.storage.memory, self.device().engine()) {
            // SAFETY: no kernel is running, and tensors stay on this thread.
            (Memory::Host(_), _) => unsafe { self.flattened().host().write(0, 0, &values()) },
            (Memory::Gpu(_), Engine::Gpu(gpu)) => {
                awaited(|| gpu.client.write(&self.binding().0, Bytes::from_elems(values())))
            }
            _ => {}
        }
    }

    /// Replaces the bytes of a tensor with no gaps by `pieces`. The meta device does not ask for them.
    pub(super) fn write(&self, pieces: impl FnOnce() -> Vec<bytes::Bytes>) {
        if matches!(self.storage.memory, Memory::None) || self.device().meter().is_exhausted() {
            return;
        }
        let mut end = 0;
        for piece in pieces() {
            let place = end..end + piece.len();
            end = place.end;
            if let (Memory::Gpu(handle), Engine::Gpu(gpu)) = (&self.storage.memory, self.device().engine()) {
                gpu.make_room_to_upload(self.device().meter(), piece.len());
                let target = part_of(handle, self.start * self.dtype.size() + place.start, place.len());
                awaited(|| gpu.client.write(&target, Bytes::from_shared(piece, AllocationProperty::Other)));
            } else {
                // SAFETY: no kernel is running, and tensors stay on this thread.
                let own = unsafe { self.host().all_bytes_mut() };
                own[place].copy_from_slice(&piece);
            }
        }
    }

    /// Replaces the values of a tensor with no gaps by those of `parts`, which are fp32 and in the host's memory.
    pub fn write_from_host(&self, parts: &[&Self]) {
        /// Bytes that are aligned for any dtype.
        struct Words(Vec<u32>);
        impl AsRef<[u8]> for Words {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        const RUN: usize = 1 << 16;
        let dtype = self.dtype;
        let encoded = |part: &&Self| {
            let flat = part.flattened();
            let mut words = vec![0_u32; flat.columns * dtype.size() / 4];
            let runs = words.par_chunks_mut(RUN * dtype.size() / 4).zip(flat.host().row::<f32>(0).par_chunks(RUN));
            runs.for_each(|(words, values)| dtype.encode(values, bytemuck::cast_slice_mut(words)));
            bytes::Bytes::from_owner(Words(words))
        };
        self.write(|| parts.iter().map(encoded).collect());
    }

    /// Changes a whole fp32 tensor in the host's memory: where it lies, or in a copy that is written back.
    pub fn edit(&self, change: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
        if let Memory::Host(_) = self.storage.memory {
            let flat = self.flattened();
            // SAFETY: no kernel is running, and tensors stay on this thread.
            return change(bytemuck::cast_slice_mut(unsafe { flat.host().bytes_mut(0, 0, flat.columns) }));
        }
        let mut values = self.to_vec()?;
        change(&mut values).map(|()| self.overwrite(|| values))
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        Ok(self.device().read(&[self])?.swap_remove(0))
    }

    /// For the middle of a pass. If it fails there are no values, as on the meta device, and the next read reports it.
    pub fn peek(&self) -> Vec<f32> {
        self.to_vec().unwrap_or_else(|error| {
            self.device().meter().deferred.set(Some(error));
            Vec::new()
        })
    }

    pub fn host(&self) -> HostView<'_> {
        match &self.storage.memory {
            Memory::Host(buffer) => buffer.view(self.dtype, self.start, self.pitch, self.rows, self.columns),
            _ => unreachable!("a CPU kernel was given another device's tensor"),
        }
    }

    /// On a GPU: the least of its storage that can be bound and holds it, and the value of that at which it starts.
    pub fn binding(&self) -> (Handle, usize) {
        let Memory::Gpu(handle) = &self.storage.memory else {
            unreachable!("a GPU kernel was given another device's tensor")
        };
        if self.span() == 0 {
            return (part_of(handle, 0, QUAD_BYTES.min(handle.size_in_used() as usize)), 0);
        }
        let size = self.dtype.size();
        let within = self.start % (ALIGNMENT as usize / size);
        (part_of(handle, (self.start - within) * size, (within + self.span()) * size), within)
    }

    fn decode(&self, bound: &[u8], start: usize) -> Vec<f32> {
        let size = self.dtype.size();
        self.gather(|row, values| {
            self.dtype.decode(&bound[(start + row * self.pitch) * size..][..values.len() * size], values);
        })
    }

    fn gather(&self, read_row: impl Fn(usize, &mut [f32])) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        values.chunks_mut(self.columns).enumerate().for_each(|(row, values)| read_row(row, values));
        values
    }
}
