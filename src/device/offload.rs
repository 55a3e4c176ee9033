//! Tensors that are on the device only while they are used.

use super::{DType, Device, Engine, Tensor};

type Fill = Box<dyn Fn(&mut [u8])>;

pub struct Offloaded {
    device: Device,
    rows: usize,
    columns: usize,
    dtype: DType,
    fill: Fill,
    host_bytes: u64,
}

impl Device {
    /// `fill` writes the bytes at each fetch, as for `filled`. It may read a mapped file.
    pub fn offloaded(
        &self,
        rows: usize,
        columns: usize,
        dtype: DType,
        fill: impl Fn(&mut [u8]) + 'static,
    ) -> Offloaded {
        let tensor = Offloaded { device: self.clone(), rows, columns, dtype, fill: Box::new(fill), host_bytes: 0 };
        self.meter().offloaded_bytes.update(|bytes| bytes + tensor.bytes() as u64);
        tensor
    }
}

impl Offloaded {
    /// Makes its bytes now, and keeps them in the host's memory.
    pub fn kept_by_host(mut self) -> Self {
        let (meter, size) = (self.device.meter(), self.bytes());
        self.host_bytes = size as u64;
        meter.set_aside(self.host_bytes);
        if !matches!(self.device.engine(), Engine::Rehearsal) && !meter.is_exhausted() {
            match bytemuck::try_zeroed_vec::<u32>(size / 4) {
                Ok(mut words) => {
                    (self.fill)(bytemuck::cast_slice_mut(&mut words));
                    self.fill = Box::new(move |bytes| bytes.copy_from_slice(bytemuck::cast_slice(&words)));
                }
                Err(()) => meter.refused(size),
            }
        }
        self
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    fn bytes(&self) -> usize {
        self.rows * self.columns * self.dtype.size()
    }

    /// On a GPU this only queues the upload, so the host prepares it while earlier kernels run.
    pub fn fetch(&self) -> Tensor {
        if let Engine::Gpu(gpu) = self.device.engine() {
            gpu.make_room_to_upload(self.bytes());
        }
        self.device.filled(self.rows, self.columns, self.dtype, &self.fill)
    }
}

impl Drop for Offloaded {
    fn drop(&mut self) {
        let meter = self.device.meter();
        meter.offloaded_bytes.update(|bytes| bytes - self.bytes() as u64);
        meter.host_bytes.update(|bytes| bytes - self.host_bytes);
    }
}
