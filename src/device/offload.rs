//! Tensors that wait in the host's memory or in a file, and come to the device a block of the model at a time.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;

use super::arena::ALIGNMENT;
use super::{DType, Device, Tensor};

/// The tensors of a larger block come one at a time.
const LARGEST_BLOCK_BYTES: usize = 768 << 20;

/// Gives a tensor's bytes, in pieces that follow each other.
pub type Source = Box<dyn Fn() -> Vec<Bytes>>;

struct Member {
    rows: usize,
    columns: usize,
    dtype: DType,
    /// In the block.
    start: usize,
    source: Source,
}

impl Member {
    fn bytes(&self) -> usize {
        self.rows * self.columns * self.dtype.size()
    }

    fn end(&self) -> usize {
        (self.start + self.bytes()).next_multiple_of(ALIGNMENT as usize)
    }
}

/// The room on a device that holds the block in use. Work is done in order, so the next block can be queued behind it.
#[derive(Default)]
pub struct Landing {
    buffer: RefCell<Option<Tensor>>,
    blocks: Cell<usize>,
    /// A block's number and, if it is too large to come whole, its member's.
    holds: Cell<Option<(usize, Option<usize>)>>,
}

/// Tensors that are used at about one time.
pub struct Block {
    device: Device,
    landing: Rc<Landing>,
    number: usize,
    members: RefCell<Vec<Member>>,
    host_bytes: Cell<u64>,
}

#[derive(Clone)]
pub struct Offloaded {
    block: Rc<Block>,
    index: usize,
}

impl Block {
    pub fn new(device: &Device, landing: Rc<Landing>) -> Rc<Self> {
        let number = landing.blocks.replace(landing.blocks.get() + 1);
        Rc::new(Self { device: device.clone(), landing, number, members: RefCell::default(), host_bytes: Cell::new(0) })
    }

    fn bytes(&self) -> usize {
        self.members.borrow().last().map_or(0, Member::end)
    }

    /// Adds a tensor whose bytes lie elsewhere, such as in a mapped file.
    pub fn add(self: &Rc<Self>, rows: usize, columns: usize, dtype: DType, source: Source) -> Offloaded {
        let member = Member { rows, columns, dtype, start: self.bytes(), source };
        self.device.meter().offloaded_bytes.update(|bytes| bytes + member.bytes() as u64);
        let needed = if member.end() > LARGEST_BLOCK_BYTES { member.bytes() } else { member.end() };
        let mut buffer = self.landing.buffer.borrow_mut();
        if buffer.as_ref().is_none_or(|buffer| buffer.bytes() < needed) {
            // The old one goes first, so that the new one can take its place.
            *buffer = None;
            *buffer = Some(self.device.empty(1, needed.div_ceil(16) * 4, DType::F32));
        }
        self.landing.holds.set(None);
        let mut members = self.members.borrow_mut();
        members.push(member);
        Offloaded { block: self.clone(), index: members.len() - 1 }
    }

    /// Adds one whose bytes `fill` writes now, as for `Device::filled`, and the host keeps.
    pub fn keep(self: &Rc<Self>, rows: usize, columns: usize, dtype: DType, fill: impl FnOnce(&mut [u8])) -> Offloaded {
        let meter = self.device.meter();
        let size = rows * columns * dtype.size();
        self.host_bytes.update(|bytes| bytes + size as u64);
        meter.set_aside(size as u64);
        let mut kept = Bytes::new();
        if !self.device.is_meta() && !meter.is_exhausted() {
            match bytemuck::try_zeroed_vec::<u32>(size / 4) {
                Ok(mut words) => {
                    fill(bytemuck::cast_slice_mut(&mut words));
                    kept = Bytes::from_owner(Words(words));
                }
                Err(()) => meter.refused(size),
            }
        }
        self.add(rows, columns, dtype, Box::new(move || vec![kept.clone()]))
    }
}

struct Words(Vec<u32>);

impl AsRef<[u8]> for Words {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Offloaded {
    pub fn rows(&self) -> usize {
        self.block.members.borrow()[self.index].rows
    }

    /// It is valid until another block's tensor is fetched. On a GPU this only queues the upload.
    pub fn fetch(&self) -> Tensor {
        let Block { landing, number, members, .. } = &*self.block;
        let members = members.borrow();
        let buffer = landing.buffer.borrow().clone().expect("adding a tensor made it");
        let alone = (self.block.bytes() > LARGEST_BLOCK_BYTES).then_some(self.index);
        let place = |member: &Member| {
            let start = if alone.is_some() { 0 } else { member.start };
            buffer.reinterpreted(start, member.rows, member.columns, member.dtype)
        };
        if landing.holds.replace(Some((*number, alone))) != Some((*number, alone)) {
            let coming = alone.map_or(&members[..], |index| &members[index..=index]);
            coming.iter().for_each(|member| place(member).write(&member.source));
        }
        place(&members[self.index])
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let meter = self.device.meter();
        let offloaded: usize = self.members.get_mut().iter().map(Member::bytes).sum();
        meter.offloaded_bytes.update(|bytes| bytes - offloaded as u64);
        meter.host_bytes.update(|bytes| bytes - self.host_bytes.get());
    }
}
