//! Gathers Flux's four networks: from a diffusers folder, from one file, or from a file for each.

use std::path::Path;

use serde::Deserialize;

use super::{LATENT_CHANNELS, Parts, names};
use crate::config::ModelPlan;
use crate::error::{Error, Problems, Result};
use crate::models::clip::{self, ClipConfig};
use crate::models::flow::FlowSchedule;
use crate::models::t5;
use crate::models::vae::{self, VaeConfig};
use crate::ops::Activation;
use crate::progress::Progress;
use crate::weights::{self, Folder, Location, Weights};

const PIPELINES: [&str; 5] =
    ["FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline", "FluxKontextPipeline", "FluxKontextInpaintPipeline"];
const LATENT_SCALE: f32 = 0.3611;
const LATENT_SHIFT: f32 = 0.1159;

struct Network {
    /// In a diffusers folder.
    component: &'static str,
    option: &'static str,
    what: &'static str,
    /// What may come before its names in a file.
    prefixes: &'static [&'static str],
    /// One of its names starts with one of these.
    marks: &'static [&'static str],
}

const NETWORKS: [Network; 4] = [
    Network {
        component: "transformer",
        option: "pretrained_model_name_or_path",
        what: "Flux's transformer",
        prefixes: &["model.diffusion_model.", ""],
        marks: &["double_blocks.0.img_mod.", "single_transformer_blocks.0.proj_mlp."],
    },
    Network {
        component: "vae",
        option: "ae",
        what: "a VAE",
        prefixes: &["vae.", "first_stage_model.", ""],
        marks: &["decoder.conv_in."],
    },
    Network {
        component: "text_encoder",
        option: "clip_l",
        what: "CLIP",
        prefixes: &["text_encoders.clip_l.transformer.", ""],
        marks: &["text_model.encoder.", "embeddings.token_embedding."],
    },
    Network {
        component: "text_encoder_2",
        option: "t5xxl",
        what: "T5",
        prefixes: &["text_encoders.t5xxl.transformer.", ""],
        marks: &["encoder.block.0."],
    },
];

impl Network {
    /// Its tensors, if `file` holds it.
    fn inside(&self, file: &Weights) -> Option<Weights> {
        let holds = |prefix: &&&str| self.marks.iter().any(|mark| file.has(&format!("{prefix}{mark}")));
        let prefix = self.prefixes.iter().find(holds)?;
        Some(file.clone().renamed(|name| name.strip_prefix(prefix).map(str::to_owned)))
    }

    /// The same, or what `file` is instead.
    fn take(&self, file: &Weights) -> Result<Weights> {
        self.inside(file).ok_or_else(|| {
            let Self { option, what, .. } = self;
            Error::input(match NETWORKS.iter().find(|other| other.inside(file).is_some()) {
                Some(other) => format!(
                    "{option} must be {what}, but {} is {}, which belongs in {}. Move it there.",
                    file.origin, other.what, other.option
                ),
                None => format!("{option} must be {what}, and {} holds none. Give that network's file.", file.origin),
            })
        })
    }
}

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    pipeline: String,
}

/// Whether the model at `location` is Flux.1, or one of its parts in the transformer's place.
pub fn is_flux(location: &Location, plan: &ModelPlan) -> Result<bool> {
    let file = match location {
        Location::Folder(folder) => return Ok(PIPELINES.contains(&folder.index::<Index>()?.pipeline.as_str())),
        Location::File(path) => Weights::open(path)?,
    };
    let holds = |network: &Network| network.inside(&file).is_some();
    let is_misplaced = || plan.flux.names_a_part() && !file.has("model.diffusion_model.") && NETWORKS.iter().any(holds);
    Ok(holds(&NETWORKS[0]) && !file.tensors.keys().any(|name| name.contains("lora_")) || is_misplaced())
}

pub fn read(location: Location, plan: &ModelPlan, progress: &dyn Progress) -> Result<Parts> {
    let (path, folder, whole) = match &location {
        Location::Folder(folder) => (&folder.path, Some(folder), None),
        Location::File(path) => (path, None, Some(Weights::open(path)?)),
    };
    let mut problems = Problems::default();
    let given =
        [None, plan.flux.ae.as_deref().or(plan.vae.as_deref()), plan.flux.clip.as_deref(), plan.flux.t5.as_deref()];
    let found = NETWORKS.iter().zip(given).map(|(network, given)| {
        let Network { component, option, what, .. } = network;
        let open = |path: &Path| network.take(&weights::component(path, component, progress)?);
        problems.keep(match (given, &whole) {
            (Some(path), _) => open(path),
            (None, Some(whole)) if *component == "transformer" => network.take(whole),
            (None, Some(whole)) => network.inside(whole).ok_or_else(|| {
                Error::input(format!(
                    "{option} is not set, and Flux needs {what} beside {}. Set {option} to its file.",
                    whole.origin
                ))
            }),
            (None, None) => open(&path.join(component)),
        })
    });
    let found: Vec<_> = found.collect();
    let Ok(networks) = <[_; 4]>::try_from(Vec::from_iter(found.into_iter().flatten())) else {
        return Err(problems.into_error());
    };
    // A part that is given alone has no config.
    assemble(networks, given.map(|given| folder.filter(|_| given.is_none())))
}

#[derive(Default, Deserialize)]
struct Config {
    axes_dims_rope: Option<[usize; 3]>,
    norm_num_groups: Option<std::num::NonZeroUsize>,
    scaling_factor: Option<f32>,
    shift_factor: Option<f32>,
    hidden_size: Option<usize>,
    num_attention_heads: Option<usize>,
    hidden_act: Option<String>,
}

/// Each of `networks` is described by its one of `folders`, or else by its header's metadata.
pub fn assemble(networks: [Weights; 4], folders: [Option<&Folder>; 4]) -> Result<Parts> {
    let config = |index: usize| {
        let read = |folder: &Folder| folder.json::<Config>(&format!("{}/config.json", NETWORKS[index].component));
        folders[index].map_or(Ok(Config::default()), read)
    };
    let [mut transformer, vae, clip, t5] = networks;
    if transformer.has("double_blocks.") {
        transformer = names::from_single_file(transformer);
    }
    let head_width = transformer.get("transformer_blocks.0.attn.norm_q.weight")?.count();
    let of_side = transformer.figure("rotary_side")?.unwrap_or(head_width * 7 / 16).min(head_width / 2);
    let rotary_widths = config(0)?.axes_dims_rope.unwrap_or([head_width - 2 * of_side, of_side, of_side]);
    if rotary_widths.iter().any(|&width| width % 2 == 1 || width > head_width) {
        return Err(transformer.problem(&format!("has heads that do not divide into rotary axes of {rotary_widths:?}")));
    }
    let usual = if transformer.has("time_text_embed.guidance_embedder.") {
        FlowSchedule::BY_SIZE
    } else {
        FlowSchedule::UNSHIFTED
    };
    let schedule = folders[0].map_or(Ok(usual), |folder| folder.json("scheduler/scheduler_config.json"))?;

    let own = config(1)?;
    let vae_config = VaeConfig {
        groups: own.norm_num_groups.map(usize::from).or(vae.figure("norm_groups")?).unwrap_or(32),
        latent_channels: LATENT_CHANNELS,
        latent_scale: own.scaling_factor.unwrap_or(LATENT_SCALE),
        latent_shift: own.shift_factor.unwrap_or(LATENT_SHIFT),
        has_quant_convs: vae.has("quant_conv."),
    };
    let vae = vae::names::ours(vae)?;
    let channels = vae.get("decoder.conv_in.weight")?.shape.get(1).copied().unwrap_or(0);
    if channels != LATENT_CHANNELS {
        return Err(Error::input(format!(
            "{} is a VAE with {channels} channels, and Flux's has {LATENT_CHANNELS}. Set ae to Flux's ae.safetensors.",
            vae.origin
        )));
    }

    let own = config(2)?;
    let tokenizer = match folders[2] {
        Some(folder) => clip::Tokenizer::from_folder(&folder.path.join("tokenizer"))?,
        None => clip::Tokenizer::of_single_file(&clip)?,
    };
    let head_width = own.hidden_size.zip(own.num_attention_heads).and_then(|(width, heads)| width.checked_div(heads));
    let head_width = head_width.or(clip.figure("text_head_width")?).unwrap_or(64);
    let activation =
        if own.hidden_act.is_some_and(|name| name == "gelu") { Activation::Gelu } else { Activation::QuickGelu };
    // Flux reads the pooled text before any projection.
    let clip =
        clip.renamed(|name| Some(clip::names::with_text_model(name)).filter(|name| name.starts_with("text_model.")));

    let networks = [transformer, vae, clip, t5.renamed(t5::encoder_name)];
    let origin = match folders {
        [Some(folder), Some(_), Some(_), Some(_)] => folder.path.display().to_string(),
        _ if networks.iter().all(|network| network.origin == networks[0].origin) => networks[0].origin.clone(),
        _ => format!(
            "{}, with {}, {} and {},",
            networks[0].origin, networks[1].origin, networks[2].origin, networks[3].origin
        ),
    };
    let tensors = networks.into_iter().zip(NETWORKS).flat_map(|(weights, Network { component, .. })| {
        weights.renamed(|name| Some(format!("{component}.{name}"))).tensors
    });
    Ok(Parts {
        weights: Weights { origin, tensors: tensors.collect(), ..Weights::default() },
        rotary_widths,
        schedule,
        vae: vae_config,
        clip: ClipConfig::new(tokenizer, false, head_width, activation),
        t5_tokenizer: t5::Tokenizer::open(folders[3].map(|folder| folder.path.join("tokenizer_2")).as_deref())?,
    })
}

/// Random weights at the real widths, with this many double and single blocks. T5 has as many as both, up to its 24.
pub fn random([double, single]: [usize; 2]) -> Result<Parts> {
    let layout = weights::unpack(include_bytes!("layout.tsv.gz"));
    let lists = [("double_blocks.", double), ("single_blocks.", single), ("encoder.block.", double + single)];
    let is_kept = |name: &str| {
        let index = |list: &str| name.split_once(list)?.1.split('.').next()?.parse::<usize>().ok();
        lists.iter().all(|&(list, count)| index(list).is_none_or(|index| index < count))
    };
    let whole = Weights::random("the random Flux", &layout).renamed(|name| is_kept(name).then(|| name.to_owned()));
    let [transformer, vae, clip, t5] = NETWORKS.each_ref().map(|network| network.take(&whole));
    assemble([transformer?, vae?, clip?, t5?], [None; 4])
}
