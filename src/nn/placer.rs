//! Places frozen matrices: dense or quantised, on the device or offloaded.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use super::layout::Layout;
use crate::device::{Block, DType, Device, Engine, Landing, Tensor};
use crate::precision::{Code, Coding, Format, Frozen, WeightPlacement, weight_scale};
use crate::weights::{FileType, Stored};

pub(super) struct WeightPlacer {
    device: Device,
    /// For ordinary layers and for delicate ones, each with its levels.
    codes: Option<[(Code, Tensor); 2]>,
    /// No matrix is placed on the device that would take its memory past this. A part that is
    /// dropped, such as a text encoder, thus leaves its room to the next.
    full_at_bytes: u64,
    landing: RefCell<Weak<Landing>>,
    /// Those that are offloaded, by their paths.
    blocks: RefCell<HashMap<String, Weak<Block>>>,
}

/// Tensors of one shape, which are stacked into one matrix.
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
        self.parts.len() * self.layout().padded_rows()
    }

    /// Gives `encode` each row and its place in `bytes`, and returns the matrix's scale.
    fn load(&self, bytes: &mut [u8], encode: impl Fn(&mut [f32], &mut [u8]) + Sync) -> f32 {
        let layout = self.layout();
        let row_bytes = bytes.len() / self.rows();
        let each = self.parts.iter().zip(bytes.chunks_mut(layout.padded_rows() * row_bytes));
        let peak = each.map(|(part, bytes)| layout.load_rows(part, bytes, row_bytes, &encode)).fold(0.0, f32::max);
        if layout.is_vector { 1.0 } else { weight_scale(peak, self.compute) }
    }

    /// Fills `bytes` with codes or with dense values, and returns the matrix's scale. Codes keep the true values.
    fn fill(&self, code: Option<Code>, bytes: &mut [u8]) -> f32 {
        let dtype = self.dtype;
        let Some(code) = code else {
            let scale = self.load(bytes, |values, row| dtype.encode(values, row));
            if scale != 1.0 {
                self.load(bytes, |values, row| {
                    values.iter_mut().for_each(|value| *value /= scale);
                    dtype.encode(values, row);
                });
            }
            return scale;
        };
        self.load(bytes, |values, row| code.encode(values, row))
    }

    /// How its file holds it, if the device can take those bytes as they are.
    fn file_type(&self) -> Option<FileType> {
        let first = self.parts[0].file_type()?;
        let is_whole_quads = (self.layout().columns() * first.bits()).is_multiple_of(128);
        let is_alike = self.parts.iter().all(|part| part.file_type() == Some(first));
        (self.layout().is_as_in_file() && is_whole_quads && is_alike).then_some(first)
    }
}

impl WeightPlacer {
    pub fn new(device: &Device, placement: WeightPlacement) -> Self {
        let levels = |code: Code| (code, device.upload(&code.levels(), 1 << code.bits(), DType::F32));
        Self {
            device: device.clone(),
            codes: Code::of(placement.quantize).map(|code| [code, Code::Int8].map(levels)),
            full_at_bytes: device.meter().live_bytes().saturating_add(placement.resident_bytes),
            landing: RefCell::default(),
            blocks: RefCell::default(),
        }
    }

    pub fn place(&self, request: &Request) -> Frozen {
        let layout = request.layout();
        let rows = request.rows();
        let columns = layout.columns();
        let quantised = self.codes.clone().filter(|_| !layout.is_narrow()).map(|[asked, finest]| {
            let loses_nothing = asked.0 == Code::Fp8 && request.parts[0].is_fp8();
            if request.is_delicate && !loses_nothing { finest } else { asked }
        });
        let code = quantised.as_ref().map(|&(code, _)| code);
        // Words of codes travel as the bits of fp32.
        let (width, held) = code.map_or((columns, request.dtype), |code| (code.row_words(columns), DType::F32));
        let has_room = self.device.meter().live_bytes() + (rows * width * held.size()) as u64 <= self.full_at_bytes;

        let scale = Cell::new(1.0);
        let fill = |bytes: &mut [u8]| scale.set(request.fill(code, bytes));
        let frozen = if has_room || layout.is_vector {
            Frozen::new(self.device.filled(rows, width, held, fill))
        } else if let Some(file_type) = request.file_type().filter(|_| code.is_none()) {
            return self.leave_in_file(request, file_type);
        } else {
            Frozen::offloaded(self.block(request.block).keep(rows, width, held, fill))
        };
        let coding = quantised.map(|(code, levels)| Coding {
            format: Some(Format::Quantised { code, levels }),
            columns,
            dtype: request.dtype,
            factor: scale.get().recip(),
        });
        frozen.coded(coding).scaled(scale.get())
    }

    /// Offloads it without a copy: the device converts the file's own bytes.
    fn leave_in_file(&self, request: &Request, file_type: FileType) -> Frozen {
        let columns = request.layout().columns();
        let is_read = !self.device.is_meta() && request.compute == DType::F16;
        let peak = request.parts.iter().filter(|_| is_read).map(Stored::peak).fold(0.0, f32::max);
        let scale = weight_scale(peak, request.compute);
        let (format, held) = match file_type {
            FileType::Float(DType::BF16) if request.dtype != DType::BF16 => (Some(Format::Bf16), DType::F32),
            FileType::Float(dtype) => (None, dtype),
            FileType::Fp8 { levels, scale } => {
                let levels = self.device.upload(&levels.map(|level| level * scale), levels.len(), DType::F32);
                (Some(Format::Fp8 { levels }), DType::F32)
            }
        };
        let width = format.as_ref().map_or(columns, |format| format.row_words(columns));
        let is_ready = format.is_none() && held == request.dtype && scale == 1.0;
        let coding = (!is_ready).then(|| Coding { format, columns, dtype: request.dtype, factor: scale.recip() });

        // On the CPU the file's pages would count against the memory that offloading is meant to save.
        let releases = matches!(self.device.engine(), Engine::Cpu);
        let parts = request.parts.clone();
        let source = Box::new(move || parts.iter().flat_map(|part| part.file_bytes(releases)).collect());
        Frozen::offloaded(self.block(request.block).add(request.rows(), width, held, source))
            .coded(coding)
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
