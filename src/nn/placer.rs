//! Places frozen matrices: dense or quantised, on the device or offloaded.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use bytes::Bytes;

use super::layout::Layout;
use crate::device::{Block, DType, Device, Engine, Landing};
use crate::precision::{Code, Coding, Frozen, PackedRun, WeightPlacement, weight_scale};
use crate::weights::{Extent, PackedRows, Packing, Scheme, Stored};

pub(super) struct WeightPlacer {
    device: Device,
    /// For ordinary layers and for delicate ones, each with a run of no rows.
    codes: Option<[(Code, PackedRun); 2]>,
    /// No matrix is placed on the device that would take its memory past this. A part that is
    /// dropped, such as a text encoder, thus leaves its room to the next.
    full_at_bytes: u64,
    landing: RefCell<Weak<Landing>>,
    /// Those that are offloaded, by their paths.
    blocks: RefCell<HashMap<String, Weak<Block>>>,
}

/// Tensors whose rows have one shape, which are stacked into one matrix.
pub(super) struct Request<'a> {
    pub parts: Vec<Stored>,
    /// When it is used.
    pub dtype: DType,
    /// That of the products that use it.
    pub compute: DType,
    pub is_delicate: bool,
    /// The path of the block that it belongs to.
    pub block: &'a str,
}

impl Request<'_> {
    fn layout(&self) -> Layout {
        Layout::of(&self.parts[0].shape)
    }

    fn rows(&self) -> usize {
        self.parts.iter().map(|part| Layout::of(&part.shape).padded_rows()).sum()
    }

    /// Gives `encode` each row and its place in `bytes`, and returns the matrix's scale.
    fn load(&self, mut bytes: &mut [u8], row_bytes: usize, encode: impl Fn(&mut [f32], &mut [u8]) + Sync) -> f32 {
        let mut peak = 0.0_f32;
        for part in &self.parts {
            let layout = Layout::of(&part.shape);
            let (own, rest) = bytes.split_at_mut(bytes.len().min(layout.padded_rows() * row_bytes));
            peak = peak.max(layout.load_rows(part, own, row_bytes, &encode));
            bytes = rest;
        }
        if self.layout().is_vector { 1.0 } else { weight_scale(peak, self.compute) }
    }

    /// Fills `bytes` with codes or with dense values, and returns the matrix's scale. Codes keep the true values.
    fn fill(&self, code: Option<Code>, bytes: &mut [u8]) -> f32 {
        let dtype = self.dtype;
        let columns = self.layout().columns();
        let Some(code) = code else {
            let scale = self.load(bytes, columns * dtype.size(), |values, row| dtype.encode(values, row));
            if scale != 1.0 {
                self.load(bytes, columns * dtype.size(), |values, row| {
                    values.iter_mut().for_each(|value| *value /= scale);
                    dtype.encode(values, row);
                });
            }
            return scale;
        };
        self.load(bytes, code.scheme().row_bytes(columns), |values, row| code.encode(values, row))
    }

    /// What `pieces` gives for each part, if the device can take every part as its file holds it.
    fn as_in_file<T: Clone>(&self, pieces: fn(&Stored) -> Option<Vec<T>>) -> Option<Vec<T>> {
        let all = self.parts.iter().map(pieces).collect::<Option<Vec<_>>>()?;
        self.layout().is_as_in_file().then(|| all.concat())
    }

    fn floats(&self) -> Option<Vec<Extent>> {
        let dtype = self.parts[0].dtype();
        let is_whole_quads = (self.layout().columns() * dtype.size()).is_multiple_of(16);
        self.as_in_file(Stored::floats)
            .filter(|_| is_whole_quads && self.parts.iter().all(|part| part.dtype() == dtype))
    }

    fn coding(&self, runs: Vec<PackedRun>, scale: f32) -> Coding {
        Coding { runs, rows: self.rows(), columns: self.layout().columns(), dtype: self.dtype, factor: scale.recip() }
    }
}

/// The fp32 columns that hold `bytes`.
fn words(bytes: usize) -> usize {
    bytes.div_ceil(16) * 4
}

impl WeightPlacer {
    pub fn new(device: &Device, placement: WeightPlacement) -> Self {
        let run = |code: Code| (code, PackedRun::new(device, code.packing().into(), 0, Vec::new()));
        Self {
            device: device.clone(),
            codes: Code::of(placement.quantize).map(|code| [code, Code::Int8].map(run)),
            full_at_bytes: device.meter().live_bytes().saturating_add(placement.resident_bytes),
            landing: RefCell::default(),
            blocks: RefCell::default(),
        }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.device.meter().live_bytes() + bytes as u64 <= self.full_at_bytes
    }

    pub fn place(&self, request: &Request) -> Frozen {
        let layout = request.layout();
        let asked = self.codes.as_ref().filter(|_| !layout.is_narrow());
        let asked = asked.map(|[asked, finest]| if request.is_delicate { finest } else { asked });
        let code = asked.map(|&(code, _)| code);
        // Only what halves a file's size is worth a second rounding.
        let is_halved = |rows: &PackedRows| code.is_some_and(|code| 2 * code.bits() <= rows.packing().scheme.bits());
        match request.as_in_file(Stored::packed) {
            Some(packed) if !layout.is_vector && !packed.iter().all(is_halved) => {
                return self.keep_packed(request, packed);
            }
            _ => {}
        }

        let (rows, width, held) = match code {
            Some(code) => (1, words(request.rows() * code.scheme().row_bytes(layout.columns())), DType::F32),
            None => (request.rows(), layout.columns(), request.dtype),
        };
        let scale = Cell::new(1.0);
        let fill = |bytes: &mut [u8]| scale.set(request.fill(code, bytes));
        let frozen = if self.has_room(rows * width * held.size()) || layout.is_vector {
            Frozen::new(self.device.filled(rows, width, held, fill))
        } else if let Some(floats) = request.floats().filter(|_| code.is_none()) {
            return self.leave_in_file(request, floats);
        } else {
            Frozen::offloaded(self.block(request.block).keep(rows, width, held, fill))
        };
        let runs = asked.map(|(_, run)| vec![PackedRun { rows: request.rows(), ..run.clone() }]);
        frozen.coded(runs.map(|runs| request.coding(runs, scale.get()))).scaled(scale.get())
    }

    /// That of a matrix whose values are not converted here.
    fn scale(&self, request: &Request) -> f32 {
        let is_read = !self.device.is_meta() && request.compute == DType::F16;
        weight_scale(request.parts.iter().filter(|_| is_read).map(Stored::peak).fold(0.0, f32::max), request.compute)
    }

    /// On the CPU a file's pages would count against the memory that offloading is meant to save.
    fn releases_offloaded(&self) -> bool {
        matches!(self.device.engine(), Engine::Cpu)
    }

    /// Holds a quantised file's own blocks, which the device decodes.
    fn keep_packed(&self, request: &Request, packed: Vec<PackedRows>) -> Frozen {
        let mut runs = Vec::new();
        let mut bytes = 0;
        for alike in packed.chunk_by(|a, b| a.packing() == b.packing()) {
            let has_scales = alike.iter().any(PackedRows::has_scales);
            let scales = alike.iter().filter(|_| has_scales).flat_map(PackedRows::scales).collect();
            let rows = alike.iter().map(PackedRows::rows).sum();
            let run = PackedRun::new(&self.device, alike[0].packing().clone(), rows, scales);
            runs.push(PackedRun { first_byte: bytes, ..run });
            bytes += alike.iter().map(PackedRows::byte_count).sum::<usize>();
        }
        let scale = self.scale(request);
        let pieces = move |releases| Vec::<Bytes>::from_iter(packed.iter().map(|rows| rows.bytes(releases)));
        let frozen = if self.has_room(bytes) {
            Frozen::new(self.device.filled(1, words(bytes), DType::F32, |mut rest| {
                pieces(true).into_iter().for_each(|piece| bytes::BufMut::put_slice(&mut rest, &piece));
            }))
        } else {
            let releases = self.releases_offloaded();
            Frozen::offloaded(self.block(request.block).add(
                1,
                words(bytes),
                DType::F32,
                Box::new(move || pieces(releases)),
            ))
        };
        frozen.coded(Some(request.coding(runs, scale))).scaled(scale)
    }

    /// Offloads it without a copy: the device converts the file's own bytes.
    fn leave_in_file(&self, request: &Request, floats: Vec<Extent>) -> Frozen {
        let scale = self.scale(request);
        let stored = request.parts[0].dtype();
        let rows = request.rows();
        let columns = request.layout().columns();
        // Not every device can read a bf16 as one.
        let (shape, held, runs) = if stored == DType::BF16 && request.dtype != stored {
            let run =
                PackedRun::new(&self.device, Packing::new(Scheme::plain(16), Vec::new()).into(), rows, Vec::new());
            ((1, rows * columns / 2), DType::F32, vec![run])
        } else {
            ((rows, columns), stored, Vec::new())
        };
        let is_ready = stored == request.dtype && scale == 1.0;
        let releases = self.releases_offloaded();
        let source = Box::new(move || floats.iter().map(|extent| extent.clone().lend(releases)).collect());
        Frozen::offloaded(self.block(request.block).add(shape.0, shape.1, held, source))
            .coded((!is_ready).then(|| request.coding(runs, scale)))
            .scaled(scale)
    }

    fn block(&self, path: &str) -> Rc<Block> {
        let mut blocks = self.blocks.borrow_mut();
        blocks.get(path).and_then(Weak::upgrade).unwrap_or_else(|| {
            let landing = self.landing.borrow().upgrade().unwrap_or_default();
            self.landing.replace(Rc::downgrade(&landing));
            let block = Block::new(&self.device, landing);
            blocks.insert(path.to_owned(), Rc::downgrade(&block));
            block
        })
    }
}
