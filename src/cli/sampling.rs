//! What `sample` and `grid` share: their flags, and the model, adapters and prompts that those name.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::{ArgMatches, Args, Command, value_parser};
use image::RgbImage;

use super::adapter_argument::{AdapterArgument, finite};
use super::adapter_tools::{is_control_network, share};
use super::out::Out;
use super::{Console, flags};
use crate::adapters::{AdapterFile, Control, Tokens};
use crate::config::{ModelPlan, Options, SAMPLING_OPTIONS, SamplePrompt, adapter_tag, read_prompts};
use crate::data::ControlImage;
use crate::device::{self, Device, Fit};
use crate::error::{Error, Problems, Result};
use crate::families::{Checkpoint, FamilySpec, Guidance};
use crate::networks::Size;
use crate::ops::check::calibrate;
use crate::paths::short_name;
use crate::precision::Policy;
use crate::progress::Progress;
use crate::sample::{Applied, Job, Request, SamplingPipeline, Start};
use crate::weights::{CONFIG, HASH_KEY, Weights};

#[derive(Args)]
pub struct Sampling {
    /// A .safetensors or .gguf file, a diffusers folder or a Hub id
    #[arg(long)]
    pub model: PathBuf,
    /// What to generate; (word:1.2) weighs a word as in ComfyUI. May be repeated
    #[arg(long, allow_hyphen_values = true, required_unless_present = "prompts")]
    prompt: Vec<String>,
    /// A file of prompts, as for sample_prompts: one on each line, with switches such as --w 768 --d 7
    #[arg(long, value_name = "FILE", aliases = ["sample_prompts", "prompt_file", "prompts_file", "from_file"])]
    prompts: Option<PathBuf>,
    /// New tokens from pivotal tuning, a NAME_emb.safetensors. The prompt calls them by their word, or as <s0><s1> [default: the file beside an adapter]
    #[arg(long, value_name = "FILE")]
    embeddings: Option<PathBuf>,
    /// The image that a ControlNet or an LLLite follows, or that the model edits. Repeat it for each reference of an edit. The first sets the size, unless --width or --height does
    #[arg(long = "control_image", alias = "control-image", visible_alias = "image")]
    control_image: Vec<PathBuf>,
    /// The negative prompt: what to avoid
    #[arg(long, allow_hyphen_values = true)]
    negative: Option<String>,
    /// Denoising steps [default: the family's own; 25 for SDXL]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1000))]
    steps: Option<u16>,
    /// The guidance scale; 1 is none, or 0 for Z-Image [default: the family's own; 5 for SDXL]
    #[arg(long, value_parser = finite)]
    cfg: Option<f32>,
    /// The same seed starts from the same noise as in ComfyUI and diffusers
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// In pixels [default: the model's own size]
    #[arg(long, value_parser = value_parser!(u16).range(1..=16_384))]
    width: Option<u16>,
    /// In pixels [default: the model's own size]
    #[arg(long, value_parser = value_parser!(u16).range(1..=16_384))]
    height: Option<u16>,
}

#[derive(Args, Default)]
pub struct Img2Img {
    /// img2img: the image to start from. It sets the size, unless --width or --height does [default: --image]
    #[arg(long = "init_image", requires = "strength")]
    init_image: Option<PathBuf>,
    /// img2img: the share of the steps that are taken. Near 0 keeps the image, and 1 leaves next to nothing of it
    #[arg(long, value_parser = share)]
    strength: Option<f64>,
}

pub fn command<A: Args>(name: &'static str) -> Command {
    flags::command::<A>(name, &[&flags::DEVICE[..], &flags::QUANTIZE, &SAMPLING_OPTIONS, flags::PARTS].concat())
        .args(flags::renamed("sample_sampler", "sampler").chain(flags::renamed("sample_schedule", "schedule")))
}

enum Opened {
    Adapter(AdapterFile),
    Control(Control),
}

/// Adapters that apply together, each at its strength.
#[derive(Default)]
pub struct AdapterSet {
    opened: Vec<(Opened, f32)>,
    tokens: Option<Tokens>,
    /// As an image's text names them.
    pub applied: Vec<Applied>,
}

impl AdapterSet {
    fn has_control(&self) -> bool {
        self.opened.iter().any(|(opened, _)| matches!(opened, Opened::Control(_)))
    }

    /// Each strength is multiplied by `factor`.
    pub fn job(&self, factor: f32, requests: &[Request]) -> Job<'_> {
        let mut job = Job { tokens: self.tokens.as_ref(), requests: requests.to_vec(), ..Job::default() };
        for (opened, strength) in &self.opened {
            match opened {
                Opened::Adapter(file) => job.adapters.push((file, strength * factor)),
                Opened::Control(control) => job.controls.push((control, strength * factor)),
            }
        }
        if let Some(tokens) = &self.tokens {
            job.requests.iter_mut().for_each(|request| request.spell_out(&tokens.names));
        }
        job
    }
}

/// Everything has been checked, and nothing is loaded.
pub struct Prepared {
    pub sets: Vec<AdapterSet>,
    /// One for each prompt.
    pub requests: Vec<Request>,
    checkpoint: Checkpoint,
    device: Device,
    options: Options,
    policy: Policy,
}

impl Sampling {
    /// `problems` are those that the command has found.
    pub fn prepare(
        &self,
        sets: &[Vec<AdapterArgument>],
        img2img: &Img2Img,
        out: &Path,
        mut problems: Problems,
        matches: &ArgMatches,
        console: &Console,
    ) -> Result<Prepared> {
        let options = flags::options("", matches)?;
        let images = self.control_image.iter().chain(&img2img.init_image).chain(&self.prompts);
        problems.keep(Out::Png.check(out, images.map(PathBuf::as_path), true));
        refuse_tags(self.prompt.iter().chain(&self.negative), &mut problems);
        let mut model = options.model(self.model.clone(), &mut problems);
        let tokens = Vec::from_iter(sets.iter().map(|set| self.follow(set, &mut model, matches, &mut problems)));
        let usual = options.usual_prompt((0, 0), &mut problems);
        console.remark(&problems.take_remarks());
        let device = problems.keep(options.device().and_then(device::open));
        let Some((device, checkpoint)) = device.zip(problems.keep(Checkpoint::outline(&model, console))) else {
            return Err(problems.into_error());
        };
        checkpoint.family.warnings().iter().for_each(|warning| console.warn(warning));
        let open = |(set, tokens): (&Vec<_>, Option<PathBuf>)| open_set(set, tokens, &checkpoint, &mut problems);
        let opened = Vec::from_iter(sets.iter().zip(tokens).map(open));
        let spec = checkpoint.family.spec();
        let has_control = opened.iter().any(AdapterSet::has_control);
        let requests = self.requests(usual, img2img, has_control, out, spec, &mut problems);
        let all_opened = opened.iter().zip(sets).all(|(own, set)| own.opened.len() == set.len());
        if has_control && requests.iter().any(|request| request.controls.is_empty()) {
            problems.add("A ControlNet or an LLLite needs an image to follow. Pass --control_image.");
        }
        if !has_control && !spec.reads_references && all_opened && requests.iter().any(|own| !own.controls.is_empty()) {
            problems.add(
                "--control_image needs a ControlNet or an LLLite to read it. Pass one as --adapter, or add --strength for img2img.",
            );
        }
        self.warn_of_idle(&opened, &requests, spec, &mut problems);
        let remarks = problems.take_remarks();
        problems.finish()?;
        console.remark(&remarks);

        let checkpoint = checkpoint.downloaded(&model, console)?;
        let (policy, other_precision) = Policy::choose(options.precision(), &device);
        other_precision.inspect(|warning| console.warn(warning));
        Ok(Prepared { sets: opened, requests, checkpoint, device, options, policy })
    }

    /// Makes `model` predict what the adapters were trained on, unless a flag says. Returns the file of their new tokens.
    fn follow(
        &self,
        adapters: &[AdapterArgument],
        model: &mut ModelPlan,
        matches: &ArgMatches,
        problems: &mut Problems,
    ) -> Option<PathBuf> {
        let mut tokens = Vec::new();
        for adapter in adapters {
            // One that cannot be read is named when it is opened.
            let Ok(file) = adapter.weights() else { continue };
            let says = |key: &str| file.metadata.get(key).is_some_and(|value| value == "True");
            model.predicts_velocity |= file.declares_velocity() && !matches.contains_id("v_parameterization");
            model.zero_terminal_snr |= says("ss_zero_terminal_snr") && !matches.contains_id("zero_terminal_snr");
            let beside = Tokens::beside(&adapter.path);
            if self.embeddings.is_none() && (beside.is_file() || says("ss_train_text_encoder_ti")) {
                tokens.push(beside);
            }
        }
        match &tokens[..] {
            [] => return self.embeddings.clone(),
            [only] if only.is_file() => {
                problems.note(format!("The adapter's new tokens are those of {}", only.display()))
            }
            [only] => problems.add(format!(
                "The adapter was trained with new tokens, and {} does not exist. Pass that file as --embeddings.",
                only.display()
            )),
            _ => problems
                .add("Several adapters have new tokens, and one file of them can be used. Pass it as --embeddings."),
        }
        tokens.pop().filter(|file| file.is_file())
    }

    fn requests(
        &self,
        usual: SamplePrompt,
        img2img: &Img2Img,
        has_control: bool,
        out: &Path,
        spec: FamilySpec,
        problems: &mut Problems,
    ) -> Vec<Request> {
        // With a strength, the only image is the start, and a control network follows it too.
        let is_start = img2img.strength.is_some() && img2img.init_image.is_none();
        let start = img2img.init_image.as_ref().or(self.control_image.first().filter(|_| is_start));
        let controls = self.control_image.iter().filter(|_| !is_start || has_control);
        if is_start && self.control_image.len() > 1 {
            problems.add("img2img starts from one image. Give that as --init_image, and the references as --image.");
        }
        if is_start && start.is_none() {
            problems.add(
                "--strength is for img2img, and needs --image. An adapter's strength goes in --adapter FILE:STRENGTH.",
            );
        }
        let start = start.and_then(|path| problems.keep(ControlImage::open(path)));
        let controls = Vec::from_iter(controls.filter_map(|path| problems.keep(ControlImage::open(path))));
        let side = |given: Option<u16>| given.map_or(spec.native_side, usize::from);
        let size = match (start.as_ref().or(controls.first()), self.width, self.height) {
            (Some(image), None, None) => size_like(image.size(), spec),
            (_, width, height) => (side(width), side(height)),
        };
        let steps = self.steps.map(usize::from);
        let usual = SamplePrompt { negative: self.negative.clone(), steps, guidance: self.cfg, size, ..usual };
        let of_flag =
            |text: &String| Request::new(&SamplePrompt { text: text.clone(), ..usual.clone() }, self.seed, spec);
        let mut requests = Vec::from_iter(self.prompt.iter().map(of_flag));
        requests.retain(|request| problems.keep(request.check(spec, "--width or --height")).is_some());
        for prompt in self.prompts.iter().flat_map(|file| read_prompts(file, &usual, problems)).collect::<Vec<_>>() {
            problems.keep(Out::Png.check(out, prompt.controls.iter().map(PathBuf::as_path), true));
            refuse_tags([&prompt.text].into_iter().chain(&prompt.negative), problems);
            requests.push(Request::of_line(&prompt, self.seed, spec, problems));
        }
        for request in &mut requests {
            if request.controls.is_empty() {
                problems.keep(request.add_controls(&controls, spec));
            }
            let image = start.as_ref().and_then(|image| problems.keep(image.at(request.size)));
            request.start =
                image.zip(img2img.strength).map(|(image, strength)| Start { image: Rc::new(image), strength });
            if request.steps_taken(spec) == 0 {
                problems.add(format!("--strength leaves none of the {} steps. Raise it, or --steps.", request.steps));
            }
        }
        requests
    }

    fn warn_of_idle(&self, sets: &[AdapterSet], requests: &[Request], spec: FamilySpec, problems: &mut Problems) {
        for set in sets {
            let Some(names) = set.tokens.as_ref().map(|tokens| &tokens.names) else { continue };
            let uses = |own: &Request| [&own.prompt].into_iter().chain(&own.negative).any(|text| names.occur_in(text));
            if !set.job(1.0, requests).requests.iter().all(uses) {
                problems.warn(format!(
                    "--embeddings does nothing: the prompt has none of its tokens ({}).",
                    names.describe()
                ));
            }
        }
        if spec.is_distilled.is_none() {
            problems.warn(format!(
                "Nothing tells whether this {} is distilled, so it is sampled as a base model. If it is, add --distilled.",
                spec.name
            ));
        }
        if self.negative.is_some() && !requests.iter().any(|request| request.is_guided(spec)) {
            problems.warn(format!("--negative does nothing {}.", spec.why_unguided("--cfg")));
        }
        if self.cfg.is_some() && spec.guidance == Guidance::None {
            problems.warn(format!("--cfg does nothing for this {}, which was distilled to need none.", spec.name));
        }
    }
}

impl Prepared {
    fn pipeline(&self) -> SamplingPipeline<'_> {
        SamplingPipeline { family: &*self.checkpoint.family, policy: self.policy, quantize: self.options.quantize() }
    }

    /// Plans the memory for `jobs`, and readies the device.
    pub fn fit(&self, jobs: &[Job], console: &Console) -> Result<Fit> {
        console.begin("Planning memory", None);
        let fit = self.pipeline().fit(jobs, &self.device, self.options.memory().limit)?;
        console.note(&format!("Device: {}", self.device.description()));
        calibrate(&self.device, self.policy, console)?.iter().for_each(|warning| console.warn(warning));
        Ok(fit)
    }

    pub fn generate(&self, jobs: &[Job], fit: Fit, console: &Console) -> Result<Vec<RgbImage>> {
        self.pipeline().generate(jobs, &self.device, fit, console)
    }
}

fn refuse_tags<'a>(texts: impl Iterator<Item = &'a String>, problems: &mut Problems) {
    for tag in texts.filter_map(|text| Some(&text[adapter_tag(text)?])) {
        problems.add(format!(
            "{tag} is A1111's tag, and would be read as words. Take it out, and pass that file as --adapter FILE:STRENGTH."
        ));
    }
}

/// An image's size in whole patches, shrunk to the model's own area if it is larger.
fn size_like(image: Size, spec: FamilySpec) -> (usize, usize) {
    let scale = (spec.native_side as f64 / (image.area() as f64).sqrt()).min(1.0);
    let side = |side: usize| ((side as f64 * scale / spec.patch_side as f64).round() as usize).max(1) * spec.patch_side;
    (side(image.width), side(image.height))
}

fn open_set(
    adapters: &[AdapterArgument],
    tokens: Option<PathBuf>,
    checkpoint: &Checkpoint,
    problems: &mut Problems,
) -> AdapterSet {
    let mut set = AdapterSet::default();
    for adapter in adapters {
        let Some(weights) = problems.keep(adapter.weights()) else { continue };
        let hash = weights.metadata.get(HASH_KEY).cloned();
        set.applied.push(Applied {
            name: short_name(&adapter.path),
            strength: adapter.strength,
            hash,
            blocks: adapter.blocks.to_string(),
            is_control: is_control(&adapter.path, &weights),
        });
        let opened = problems.keep(open_adapter(adapter, weights, checkpoint));
        if let Some(Opened::Adapter(file)) = &opened {
            file.warnings.iter().for_each(|warning| problems.warn(warning));
        }
        set.opened.extend(opened.map(|opened| (opened, adapter.strength)));
    }
    set.tokens = tokens.and_then(|path| problems.keep(checkpoint.open_tokens(&path)));
    set
}

fn is_control(path: &Path, file: &Weights) -> bool {
    path.join(CONFIG).is_file() || is_control_network(file)
}

fn open_adapter(adapter: &AdapterArgument, file: Weights, checkpoint: &Checkpoint) -> Result<Opened> {
    let path = &adapter.path;
    if !is_control(path, &file) {
        return AdapterFile::of(file, &checkpoint.targets)?.weighted(&adapter.blocks).map(Opened::Adapter);
    }
    if !adapter.blocks.is_empty() {
        return Err(Error::input(format!(
            "{} is a control network, which has one strength. Remove the blocks.",
            path.display()
        )));
    }
    checkpoint.open_control(file, path).map(Opened::Control)
}
