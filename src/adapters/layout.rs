//! The two ways to name an adapter's tensors. diffusers' has no alpha, so its `up` holds the scale.

use std::collections::{HashMap, HashSet};

use super::contents::PEFT_MAGNITUDES;
use super::design::{AdapterFile, Design, designs};
use super::dora::MAGNITUDES;
use super::glora;
use super::ia3::ON_INPUT;
use super::names::{ALPHA, DIFFUSERS_PAIR, KOHYA_PAIR, is_by_output};
use super::oft::BLOCKS;
use super::{Naming, Target};
use crate::config::{AdapterLayout, NetworkPlan};
use crate::error::{Error, Result};
use crate::weights::Saved;

/// Whether diffusers' layout has names for all of its tensors.
pub fn diffusers_holds(design: &Design) -> bool {
    design.kind.is_pair() && design.dora.is_none_or(|dora| dora.on_output && design.target.site.kernel.is_none())
}

fn cannot_hold(tensor: &str) -> Error {
    Error::input(format!(
        "diffusers' layout holds only a plain LoRA, LoCon or DyLoRA, or a DoRA of Linear layers on the output axis, and this adapter has tensors such as {tensor}. \
         Set adapter_layout = \"kohya\", or change network_module and network_args."
    ))
}

/// Refuses an adapter that `layout` could not save.
pub fn check_layout(layout: AdapterLayout, targets: &[Target], plan: &NetworkPlan) -> Result<()> {
    if layout == AdapterLayout::Kohya || !plan.has_modules() {
        return Ok(());
    }
    let designs = designs(targets, plan)?;
    let wholes: HashSet<_> = targets.iter().filter_map(|target| Some(&target.site.within.as_ref()?.0)).collect();
    let has_name = |design: &Design| design.is_plain() && design.target.stays_joined(layout);
    if let Some(joined) = designs.iter().find(|design| wholes.contains(&design.target.site.path) && !has_name(design)) {
        return Err(Error::input(format!(
            "diffusers' layout has no name for {}, which is several layers as one. Set adapter_layout = \"kohya\".",
            joined.target.name
        )));
    }
    let Some(design) = designs.iter().find(|design| !diffusers_holds(design)) else { return Ok(()) };
    let mut endings = design.factors.iter().map(|factor| factor.ending);
    Err(cannot_hold(endings.find(|ending| !KOHYA_PAIR.contains(ending)).unwrap_or_default()))
}

/// What ComfyUI would leave out of this adapter in diffusers' layout, if anything.
pub fn unmapped_in_diffusers_layout(targets: &[Target], plan: &NetworkPlan) -> Option<String> {
    let designs = designs(targets, plan).ok().filter(|_| plan.has_modules())?;
    unmapped(&designs)
}

impl AdapterFile {
    pub fn unmapped_in_diffusers_layout(&self) -> Option<String> {
        unmapped(&self.designs)
    }
}

fn unmapped(designs: &[Design]) -> Option<String> {
    designs.iter().find_map(|design| match design.target.naming {
        _ if design.dora.is_some() => Some("a DoRA's magnitudes".to_owned()),
        Naming::OnlyKohyas(_) => Some(format!("layers such as {}", design.target.site.path)),
        _ => None,
    })
}

/// That of `down` at `index` 0, and of `up` at 1.
fn name_before_peft(path: &str, index: usize) -> String {
    let side = ["down", "up"][index];
    match path.rsplit_once(".to_") {
        Some((attention, layer)) => {
            format!("{attention}.processor.to_{}_lora.{side}.weight", layer.trim_end_matches(".0"))
        }
        None => format!("{path}.lora.{side}.weight"),
    }
}

fn as_kohyas(tensors: Vec<Saved>, targets: &HashMap<&str, &Target>) -> Vec<Saved> {
    let is_odd = |saved: &&Saved| is_by_output(split(saved).1, &saved.shape) && saved.shape[0] % 2 == 1;
    let reads_weight = |saved: &&Saved| [BLOCKS, ON_INPUT, glora::FIRST].contains(&split(saved).1);
    let unswappable = tensors.iter().filter(|saved| is_odd(saved) || reads_weight(saved));
    let unswappable = HashSet::<_>::from_iter(unswappable.map(|saved| split(saved).0.to_owned()));
    let rename = |mut saved: Saved| {
        let (module, ending) = split(&saved);
        let Some(target) = targets.get(module) else { return saved };
        // Beside one name of another kind, diffusers would drop all of kohya's.
        let swapped = target
            .original
            .as_ref()
            .filter(|_| target.naming == Naming::SwappedInOriginal && !unswappable.contains(module));
        let module =
            swapped.map_or(target.saved_name().to_owned(), |path| format!("lora_unet_{}", path.replace('.', "_")));
        let name = format!("{module}.{ending}");
        if swapped.is_some() && is_by_output(ending, &saved.shape) {
            let half = saved.values.len() / 2;
            saved.values.rotate_left(half);
        }
        Saved { name, ..saved }
    };
    // diffusers passes over the alphas of these.
    folded(tensors.into_iter().map(rename).collect(), |module| module.starts_with("lora_unet_final_layer_"))
}

/// The `chosen` modules that have an `up` hold their scale in that, and have no alpha.
fn folded(mut tensors: Vec<Saved>, chosen: impl Fn(&str) -> bool) -> Vec<Saved> {
    let ups = tensors.iter().map(split).filter(|&(module, ending)| ending == KOHYA_PAIR[1] && chosen(module));
    let names = HashSet::<_>::from_iter(ups.map(|(module, _)| format!("{module}.{ALPHA}")));
    let alphas = tensors.extract_if(.., |saved| names.contains(&saved.name));
    let alphas = HashMap::<_, _>::from_iter(alphas.map(|saved| (split(&saved).0.to_owned(), saved.values[0])));
    for up in tensors.iter_mut().filter(|saved| split(saved).1 == KOHYA_PAIR[1]) {
        if let Some(scale) = alphas.get(split(up).0).map(|alpha| alpha / up.shape[1] as f32) {
            up.values.iter_mut().for_each(|value| *value *= scale);
        }
    }
    tensors
}

/// Its module, and its ending.
fn split(saved: &Saved) -> (&str, &str) {
    saved.name.split_once('.').unwrap_or_default()
}

/// `tensors`, which are named after their targets, in `layout`.
pub fn arrange(tensors: Vec<Saved>, layout: AdapterLayout, targets: &[Target]) -> Result<Vec<Saved>> {
    let targets: HashMap<_, _> = targets.iter().map(|target| (target.name.as_str(), target)).collect();
    if layout == AdapterLayout::Kohya {
        return Ok(as_kohyas(tensors, &targets));
    }
    let has_magnitudes = tensors.iter().any(|saved| saved.name.ends_with(MAGNITUDES));
    let rename = |Saved { name, shape, values }: Saved| {
        let (module, ending) = name.split_once('.').unwrap_or_default();
        let target = targets.get(module).ok_or_else(|| cannot_hold(&name))?;
        let original = target.original.as_ref().filter(|_| target.naming == Naming::Original && !has_magnitudes);
        let path = &original.map_or(target.site.path.clone(), |path| format!("diffusion_model.{path}"));
        if ending == MAGNITUDES {
            return Ok(Saved { name: format!("{path}{PEFT_MAGNITUDES}.weight"), shape: vec![values.len()], values });
        }
        let index = KOHYA_PAIR.iter().position(|&known| known == ending).ok_or_else(|| cannot_hold(&name))?;
        let name = match target.naming {
            Naming::BeforePeft if !has_magnitudes => name_before_peft(path, index),
            _ => format!("{path}.{}", DIFFUSERS_PAIR[index]),
        };
        Ok(Saved { name, shape, values })
    };
    folded(tensors, |_| true).into_iter().map(rename).collect()
}
