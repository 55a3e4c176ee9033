//! Places frozen matrices: dense or quantised, on the device or offloaded.

use super::layout::Layout;
use crate::device::{DType, Device, Tensor};
use crate::precision::{Code, Coding, Frozen, Holding};
use crate::weights::Stored;

pub(super) struct Shelf {
    device: Device,
    /// For ordinary layers and for delicate ones, each with its levels.
    codes: Option<[(Code, Tensor); 2]>,
    /// No matrix is placed on the device that would take its memory past this. A part that is
    /// dropped, such as a text encoder, thus leaves its room to the next.
    full_at_bytes: u64,
}

impl Shelf {
    pub fn new(device: &Device, holding: Holding) -> Self {
        let levels = |code: Code| (code, device.upload(&code.levels(), 1 << code.bits(), DType::F32));
        Self {
            device: device.clone(),
            codes: Code::of(holding.quantize).map(|code| [code, Code::Int8].map(levels)),
            full_at_bytes: device.meter().live_bytes().saturating_add(holding.resident_bytes),
        }
    }

    /// Stacks `parts`, which have one shape, into a matrix that is `dtype` when it is used.
    pub fn place(&self, parts: Vec<Stored>, dtype: DType, is_delicate: bool) -> Frozen {
        let layout = Layout::of(&parts[0].shape);
        let (rows, columns) = (parts.len() * layout.padded_rows(), layout.columns());
        let coding = self.codes.clone().filter(|_| !layout.is_narrow()).map(|[asked, finest]| {
            let loses_nothing = asked.0 == Code::Fp8 && parts[0].is_fp8();
            if is_delicate && !loses_nothing { finest } else { asked }
        });
        let coding = coding.map(|(code, levels)| Coding { code, levels, columns, dtype });
        let code = coding.as_ref().map(|coding| coding.code);
        // Words of codes travel as the bits of fp32.
        let (width, held) = code.map_or((columns, dtype), |code| (code.row_words(columns), DType::F32));
        let row_bytes = width * held.size();
        let fill = move |bytes: &mut [u8]| {
            for (part, bytes) in parts.iter().zip(bytes.chunks_mut(layout.padded_rows() * row_bytes)) {
                match code {
                    Some(code) => layout.load_rows(part, bytes, row_bytes, |values, row| code.encode(values, row)),
                    None => layout.load(part, dtype, bytes),
                }
            }
        };
        let has_room = self.device.meter().live_bytes() + (rows * row_bytes) as u64 <= self.full_at_bytes;
        let frozen = if has_room || layout.is_vector {
            Frozen::new(self.device.filled(rows, width, held, fill))
        } else {
            // Quantising is too slow to do at each use.
            let offloaded = self.device.offloaded(rows, width, held, fill);
            Frozen::offloaded(if code.is_some() { offloaded.kept_by_host() } else { offloaded })
        };
        frozen.coded(coding)
    }
}
