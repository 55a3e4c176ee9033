//! diffusers' `JointTransformerBlock`. Unlike Flux's, it may have a second attention over the image alone, and in the
//! last one the text is only looked at.

use crate::error::Result;
use crate::families::flux::names::{STREAMS, StreamNames};
use crate::networks::dit::*;
use crate::nn::{Builder, HeadNorms, Linear, Step};
use crate::ops::{Var, stack_rows};

struct Stream {
    modulation: Linear,
    qkv: Linear,
    norms: HeadNorms,
    /// The attention's last layer, and the feed-forward layers. The last block's text has neither.
    rest: Option<(Linear, Mlp)>,
    second: Option<Attention>,
}

/// The text's stream, and the image's.
pub struct Block([Stream; 2]);

/// SD 3 has no norms of queries and keys.
fn qkv_and_norms(at: &Builder, names: &AttentionNames, widths: Widths) -> Result<(Linear, HeadNorms)> {
    let qkv = Linear::fused(at, &names.qkv, widths.model, widths.model)?.named(&at.at(names.joined));
    let norms = at.optional(names.norms[0]).map(|_| widths.norms(at, names)).transpose()?;
    Ok((qkv, norms.unwrap_or_else(|| HeadNorms::absent(at, widths.norm))))
}

impl Stream {
    fn new(at: &Builder, names: &StreamNames, second: Option<Builder>, widths: Widths) -> Result<Self> {
        let width = widths.model;
        let (qkv, norms) = qkv_and_norms(&at.at("attn"), &names.attention, widths)?;
        let rest = at.optional(names.feed).map(|feed| -> Result<_> {
            Ok((Linear::new(&at.at("attn").at(names.attention.out), width, width)?, Mlp::with_gelu(&feed, width)?))
        });
        let second = second.map(|at| -> Result<_> {
            let (qkv, norms) = qkv_and_norms(&at, &IMAGE, widths)?;
            Ok(Attention { qkv, norms, out: Linear::new(&at.at(IMAGE.out), width, width)? })
        });
        let rows = match (&rest, &second) {
            (None, _) => 2,
            (_, None) => 6,
            _ => 9,
        };
        let modulation = Linear::new(&at.at(names.modulation), width, rows * width)?;
        Ok(Self { modulation, qkv, norms, rest: rest.transpose()?, second: second.transpose()? })
    }

    /// Returns q, k and v, and the modulations of attention, the feed-forward layers and any second attention.
    fn enter(&self, step: &Step, x: &Var, temb: &Var) -> (Var, Vec<Modulation>) {
        if self.rest.is_none() {
            let [scale, shift] = chunks(step, &self.modulation, temb);
            return (self.qkv.forward(step, &modulated(step, x, Some(&shift), &scale)), Vec::new());
        }
        let rows = match self.second {
            Some(_) => chunks::<9>(step, &self.modulation, temb).to_vec(),
            None => chunks::<6>(step, &self.modulation, temb).to_vec(),
        };
        let modulations = Vec::from_iter(rows.as_chunks().0.iter().cloned().map(Modulation::new));
        (self.qkv.forward(step, &modulations[0].before(step, x)), modulations)
    }

    fn leave(&self, step: &Step, x: &Var, attended: &Var, modulations: &[Modulation], sample: &Sample) -> Var {
        let Some((out, feed)) = &self.rest else { return x.clone() };
        let mut sum = modulations[0].after(step, x, &out.forward(step, attended));
        if let Some(second) = &self.second {
            let alone = second.alone(step, &modulations[2].before(step, x), &sample.rotary.of(0..x.value.rows()));
            sum = modulations[2].after(step, &sum, &alone);
        }
        modulations[1].around(step, &sum, |x| feed.forward(step, x))
    }
}

impl Block {
    pub fn new(at: &Builder, widths: Widths) -> Result<Self> {
        at.heads(widths.model, widths.norm)?;
        Ok(Self([
            Stream::new(at, &STREAMS[0], None, widths)?,
            Stream::new(at, &STREAMS[1], at.optional("attn2"), widths)?,
        ]))
    }

    pub fn forward(&self, step: &Step, x: &Var, sample: &Sample) -> Var {
        let parts = sample.split(step, x);
        let entered = self.0.iter().zip(&parts).map(|(stream, x)| {
            let (qkv, modulations) = stream.enter(step, x, &sample.temb);
            ((qkv, &stream.norms), modulations)
        });
        let (entered, modulations): (Vec<_>, Vec<_>) = entered.unzip();
        let attended = sample.rotary.attend(step, entered);
        let leave =
            |index: usize| self.0[index].leave(step, &parts[index], &attended[index], &modulations[index], sample);
        stack_rows(step.tape, vec![leave(0), leave(1)])
    }
}
