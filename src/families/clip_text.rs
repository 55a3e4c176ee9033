//! One or two CLIPs as a text encoder: they give a context, and for most families a pooled row.

use super::emphasis;
use crate::components::Found;
use crate::config::ModelPlan;
use crate::device::DType;
use crate::error::Result;
use crate::families::prompt;
use crate::families::text::{Prompt, TextEncoder, TextSource};
use crate::networks::clip::{Clip, ClipConfig, LENGTH, Reading};
use crate::networks::layerwise::Tokens;
use crate::networks::unet::Text;
use crate::nn::Step;
use crate::ops::{Var, convert, join_columns, multiply, stack_rows};
use crate::precision::Role;

/// Runs the encoders on the ids of each text's words.
pub type ReadText = fn(&Step, &[Clip], &[Vec<u32>], Reading) -> Text;

/// What the one encoder's last layer gives, after its norm.
pub fn read_one(step: &Step, encoders: &[Clip], texts: &[Vec<u32>], reading: Reading) -> Text {
    let encoded = encoders[0].encode(step, texts, reading);
    Text { context: encoded.join_chunks(step, encoders[0].final_norm.forward(step, &encoded.hidden)), pooled: None }
}

/// Both side by side, before their last layer whatever `clip_skip` says. The last `POOLED` of them give the pooled row.
pub fn read_two<const POOLED: usize>(step: &Step, encoders: &[Clip], texts: &[Vec<u32>], reading: Reading) -> Text {
    let reading = Reading { skipped_layers: 1, ..reading };
    let [first, second] = [0, 1].map(|index| encoders[index].encode(step, texts, reading));
    let rows = encoders.iter().zip([&first, &second]).skip(2 - POOLED).map(|(clip, own)| clip.pool(step, own));
    let pooled = rows.reduce(|left, right| join_columns(step.tape, &left, &right));
    Text { pooled, context: first.join_chunks(step, join_columns(step.tape, &first.hidden, &second.hidden)) }
}

/// `configs` are those of `components`.
pub fn source(
    components: Vec<Found>,
    configs: Vec<ClipConfig>,
    read_text: ReadText,
    plan: &ModelPlan,
) -> Result<TextSource> {
    if configs.iter().any(|clip| clip.tokenizer.end != configs[0].tokenizer.end) {
        return Err(components[0].unsupported("text encoders with different vocabularies"));
    }
    let reading = Reading { chunks: 1 + plan.more_chunks, skipped_layers: plan.skipped_layers };
    let tokenizer = configs[0].tokenizer.clone();
    let weighs_captions = plan.weighs_captions;
    Ok(TextSource {
        components,
        settings: format!(
            "{} {}{}",
            reading.chunks,
            reading.skipped_layers,
            if weighs_captions { " weighted" } else { "" }
        ),
        truncates: Box::new(move |text| {
            tokenizer.words(text).is_ok_and(|words| words.len() > (LENGTH - 2) * reading.chunks)
        }),
        vocabularies: configs.iter().map(ClipConfig::vocabulary).collect::<Result<_>>()?,
        load: Box::new(move |loader| {
            let clips = configs.iter().map(|config| Clip::new(loader, config)).collect::<Result<_>>()?;
            Ok(Box::new(Clips { clips, read_text, reading, weighs_captions }))
        }),
        role: Role::Ordinary,
        is_layerwise: false,
    })
}

/// The first one's ids serve all.
struct Clips {
    clips: Vec<Clip>,
    read_text: ReadText,
    reading: Reading,
    weighs_captions: bool,
}

impl Clips {
    /// The ids of a caption's words, and the weight of each.
    fn words(&self, step: &Step, caption: &str) -> Result<(Vec<u32>, Vec<f32>)> {
        let runs = if self.weighs_captions { emphasis::runs(caption) } else { vec![(caption.to_owned(), 1.0)] };
        let mut words = (Vec::new(), Vec::new());
        for (text, weight) in runs {
            words.extend(self.clips[0].words(step.adapters, &text)?.into_iter().map(|id| (id, weight as f32)));
        }
        Ok(words)
    }
}

/// As in kohya, each word's row is multiplied by its weight. A caption's first and last rows are marks.
fn weigh(step: &Step, context: &Var, weights: &[Vec<f32>]) -> Var {
    let (rows, width) = (context.value.rows() / weights.len(), context.value.columns());
    let weight =
        |own: &Vec<f32>, row: usize| own.get(row.wrapping_sub(1)).filter(|_| row + 1 < rows).copied().unwrap_or(1.0);
    let of_rows = weights.iter().flat_map(|own| (0..rows).map(move |row| weight(own, row)));
    let factors = Vec::from_iter(of_rows.flat_map(|factor| std::iter::repeat_n(factor, width)));
    let factors = context.value.device().upload(&factors, width, DType::F32).into();
    convert(step.tape, &multiply(step.tape, &convert(step.tape, context, DType::F32), &factors), context.value.dtype())
}

impl TextEncoder for Clips {
    /// A sample's prompt is encoded as in ComfyUI: whole chunks, one after the other.
    fn encode<'m>(&'m self, step: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>> {
        let Prompt::Sample(text) = text else { return self.encode_batch(step, &[text.text()]) };
        let read =
            |words: Vec<u32>| (self.read_text)(step, &self.clips, &[words], Reading { chunks: 1, ..self.reading });
        let chunks = prompt::chunks(text, LENGTH - 2, |part| self.clips[0].words(step.adapters, part))?;
        let is_weighted = chunks.iter().flatten().any(|&(_, weight)| weight != 1.0);
        let empty = if is_weighted { read(Vec::new()).context.value.to_vec()? } else { Vec::new() };
        let mut contexts = Vec::new();
        let mut pooled = None;
        for chunk in chunks {
            let text = read(chunk.iter().map(|&(id, _)| id).collect());
            let mut context = Tokens::download(&text.context.value)?;
            let tokens = context.values.chunks_mut(context.width).zip(empty.chunks(context.width)).skip(1);
            tokens.zip(chunk).for_each(|((token, empty), (_, weight))| prompt::weigh(token, empty, weight));
            contexts.push(context.upload(text.context.value.device(), text.context.value.dtype()));
            pooled = pooled.or(text.pooled);
        }
        Ok([stack_rows(step.tape, contexts)].into_iter().chain(pooled).collect())
    }

    fn encode_batch<'m>(&'m self, step: &Step<'_, 'm>, captions: &[&str]) -> Result<Vec<Var>> {
        let words = captions.iter().map(|caption| self.words(step, caption));
        let (words, weights): (Vec<_>, Vec<_>) = words.collect::<Result<_>>()?;
        let text = (self.read_text)(step, &self.clips, &words, self.reading);
        let context = if self.weighs_captions { weigh(step, &text.context, &weights) } else { text.context };
        Ok([context].into_iter().chain(text.pooled).collect())
    }
}
