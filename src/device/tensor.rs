//! The one shape of data on a device: a matrix, row by row.
//!
//! A picture is a row for each pixel and a text a row for each token, sample after sample. Widths
//! are multiples of four, so that kernels can always move four values at once.

use std::ops::Range;
use std::rc::Rc;

use cubecl::bytes::Bytes;
use cubecl::server::Handle;

use super::host::{HostBuffer, HostView};
use super::{DType, Device, Engine, gpu};
use crate::error::Result;

enum Memory {
    Host(HostBuffer),
    Gpu(Handle),
    None,
}

struct Storage {
    memory: Memory,
    bytes: usize,
    device: Device,
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.device.meter().freed(self.bytes);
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
        let bytes = rows * columns * dtype.size();
        let memory = match self.engine() {
            Engine::Cpu => self.host_buffer(bytes).map_or(Memory::None, Memory::Host),
            Engine::Gpu(gpu) => Memory::Gpu(gpu.client.empty(bytes)),
            Engine::Rehearsal => Memory::None,
        };
        self.wrap(memory, rows, columns, dtype)
    }

    /// A tensor whose bytes start as zeros and are then written by `fill`, which a rehearsal skips.
    pub fn filled(&self, rows: usize, columns: usize, dtype: DType, fill: impl FnOnce(&mut [u8])) -> Tensor {
        let bytes = rows * columns * dtype.size();
        let memory = match self.engine() {
            Engine::Cpu => self.host_buffer(bytes).map_or(Memory::None, |mut buffer| {
                fill(&mut buffer.bytes_mut()[..bytes]);
                Memory::Host(buffer)
            }),
            Engine::Gpu(gpu) => {
                let mut words = vec![0_u32; bytes / 4];
                fill(bytemuck::cast_slice_mut(&mut words));
                Memory::Gpu(gpu.client.create(Bytes::from_elems(words)))
            }
            Engine::Rehearsal => Memory::None,
        };
        self.wrap(memory, rows, columns, dtype)
    }

    pub fn zeros(&self, rows: usize, columns: usize, dtype: DType) -> Tensor {
        self.filled(rows, columns, dtype, |_| {})
    }

    pub fn upload(&self, values: &[f32], columns: usize, dtype: DType) -> Tensor {
        self.filled(values.len() / columns, columns, dtype, |bytes| dtype.encode(values, bytes))
    }

    /// The values of several tensors, in one trip to the device. A rehearsal gives none.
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
                let handles = tensors.iter().map(|tensor| tensor.handle().clone()).collect();
                let buffers = gpu.client.read(handles).map_err(gpu::failure)?;
                Ok(tensors.iter().zip(&buffers).map(|(tensor, bytes)| tensor.decode(bytes)).collect())
            }
            Engine::Rehearsal => Ok(vec![Vec::new(); tensors.len()]),
        }
    }

    fn host_buffer(&self, bytes: usize) -> Option<HostBuffer> {
        let buffer = if self.meter().is_exhausted() { None } else { HostBuffer::new(bytes) };
        if buffer.is_none() && !self.meter().is_exhausted() {
            self.meter().refused(bytes);
        }
        buffer
    }

    fn wrap(&self, memory: Memory, rows: usize, columns: usize, dtype: DType) -> Tensor {
        assert!(columns.is_multiple_of(4), "a tensor {columns} wide");
        let bytes = rows * columns * dtype.size();
        self.meter().allocated(bytes);
        let storage = Rc::new(Storage { memory, bytes, device: self.clone() });
        Tensor { storage, dtype, start: 0, pitch: columns, rows, columns }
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

    /// The index of the first value in the storage, and the values from one row to the next.
    pub fn start_and_pitch(&self) -> (usize, usize) {
        (self.start, self.pitch)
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

    /// Replaces the bits of a whole fp32 tensor. A rehearsal does not ask for them.
    pub fn overwrite(&self, values: impl FnOnce() -> Vec<f32>) {
        match (&self.storage.memory, self.device().engine()) {
            // SAFETY: no kernel is running, and tensors stay on this thread.
            (Memory::Host(_), _) => unsafe { self.flattened().host().write(0, 0, &values()) },
            (Memory::Gpu(handle), Engine::Gpu(gpu)) => gpu.client.write(handle, Bytes::from_elems(values())),
            _ => {}
        }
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

    /// For the middle of a pass. If it fails there are no values, as in a rehearsal, and the next read reports it.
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

    /// The whole storage, on a GPU.
    pub fn handle(&self) -> &Handle {
        match &self.storage.memory {
            Memory::Gpu(handle) => handle,
            _ => unreachable!("a GPU kernel was given another device's tensor"),
        }
    }

    fn decode(&self, storage: &[u8]) -> Vec<f32> {
        let size = self.dtype.size();
        self.gather(|row, values| {
            self.dtype.decode(&storage[(self.start + row * self.pitch) * size..][..values.len() * size], values);
        })
    }

    fn gather(&self, read_row: impl Fn(usize, &mut [f32])) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        values.chunks_mut(self.columns).enumerate().for_each(|(row, values)| read_row(row, values));
        values
    }
}
