//! The adapter: its kind, its layers, and the learning rate of each.

use std::path::PathBuf;

use super::blocks::{Block, BlockRanks, BlockWeights, Chosen};
use super::{ControlPlan, LayerFilter, Length, TokensPlan};
use crate::config::OwnKind;
use crate::config::arguments::{self, Arguments};
use crate::config::options::{NetworkModule, OptimizerKind, Options, USUAL_LAYERS};
use crate::config::setting::{Count, choices};
use crate::config::tracked::{Need, Tracked, When};
use crate::error::Problems;

choices!(Algorithm { Lora = "lora" | "locon", Loha = "loha", Lokr = "lokr", Oft = "diag-oft", Boft = "boft", Ia3 = "ia3", Glora = "glora", });
choices!(Preset {
    Full = "full",
    FullLinear = "full-lin",
    AttentionAndMlp = "attn-mlp",
    Attention = "attn-only",
    Unet = "unet-only",
    UnetTransformers = "unet-transformer-only",
    UnetConvolutions = "unet-convblock-only",
    Ia3 = "ia3",
});

choices!(BlockKinds { All = "all", Double = "double", Single = "single", });

pub const MOST_RANK: usize = 1024;
/// That can train.
const MOST_ENCODERS: usize = 3;

/// A part of a model that has a learning rate of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Denoiser,
    TextEncoder(usize),
}

/// The kinds of layer among which an adapter's targets are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Attention,
    /// The rest of a transformer: its projections and feed-forward layers.
    Transformer,
    /// The ResNet blocks and the resamplers.
    Resnet,
    TimeEmbedding,
    /// The first and the last layers.
    Ends,
    /// Any of T5's, which train only if they are asked for.
    T5,
}

#[derive(Clone, Copy)]
pub struct Rank {
    pub rank: usize,
    pub alpha: f32,
}

/// How each module is built, beside its rank.
#[derive(Clone, Copy)]
pub struct Form {
    pub algorithm: Algorithm,
    pub tucker: bool,
    /// For a DoRA, whether it has a magnitude for each output, and not for each input.
    pub dora_on_output: Option<bool>,
    /// If not, a file that the run starts from decides that.
    pub is_axis_chosen: bool,
    /// For a LoKr: the size of its small factor, if that is given.
    pub factor: Option<usize>,
    pub decompose_both: bool,
    pub full_matrix: bool,
    /// An OFT also scales each output.
    pub rescales: bool,
    /// An (IA)³ scales the inputs of every layer.
    pub on_input: bool,
    /// Only the layers of the (IA)³ paper are adapted.
    pub has_ia3_layers: bool,
}

impl Algorithm {
    /// Whether its change depends on the layer's weight.
    pub fn reads_weight(self) -> bool {
        matches!(self, Self::Oft | Self::Boft | Self::Ia3 | Self::Glora)
    }
}

/// Each is a probability.
#[derive(Clone, Copy, Default)]
pub struct Dropout {
    pub neuron: f64,
    pub rank: f64,
    pub module: f64,
    /// As in LyCORIS, rank dropout drops a module's outputs, and this says whether the others are scaled up.
    pub lycoris_rescales: Option<bool>,
}

#[derive(Clone)]
pub struct NetworkPlan {
    /// As kohya names it, and its `network_args`.
    pub module: String,
    pub arguments: Vec<(String, String)>,
    /// If it is a control network. Of the rest, only the start, the denoiser's learning rate and neuron dropout then count.
    pub control: Option<ControlPlan>,
    /// The model's own tensors train. Then only the learning rates and the choice of layers count.
    pub is_full: bool,
    /// kohya's `block_lr`, if it is given.
    pub block_lrs: Vec<f64>,
    /// New tokens, which train in place of the text encoders' adapters.
    pub tokens: Option<TokensPlan>,
    /// The share of the run in which the adapter trains.
    pub share: f64,
    pub form: Form,
    /// LyCORIS's `train_norm`.
    pub adapts_norms: bool,
    pub own_kind: Option<OwnKind>,
    pub rank: usize,
    pub alpha: f32,
    /// For convolutions larger than 1x1, if they are adapted.
    pub convolutions: Option<Rank>,
    /// A DyLoRA's unit of rank.
    pub dynamic_unit: Option<usize>,
    pub dropout: Dropout,
    pub max_norm: Option<f32>,
    /// An adapter to go on from, and whether it decides the modules and their ranks.
    pub start: Option<(PathBuf, bool)>,
    /// If there are any, the denoiser's layers must also have one of these at the end of their paths.
    pub layer_names: Vec<String>,
    pub filter: LayerFilter,
    /// When each text encoder stops training.
    pub encoder_stops: [Option<Length>; MOST_ENCODERS],
    /// No parameter group holds values of two parts, even at one learning rate.
    pub keeps_parts_apart: bool,
    /// For other layers, and for convolutions larger than 1x1.
    block_ranks: [BlockRanks; 2],
    denoiser_layers: &'static [Layer],
    encoder_layers: &'static [Layer],
    adapts_t5: bool,
    denoiser_lr: f64,
    /// Never empty. The last serves any later encoders too.
    encoder_lrs: Vec<f64>,
    /// LoRA+: for the denoiser, and for the encoders.
    boosts: [f64; 2],
    block_weights: [Option<BlockWeights>; 5],
    least_block_weight: f64,
}

impl NetworkPlan {
    /// Whether it trains an adapter for each of some layers.
    pub fn has_modules(&self) -> bool {
        self.control.is_none() && !self.is_full
    }

    /// The ranks that train are the multiples of this.
    pub fn unit(&self) -> usize {
        self.dynamic_unit.unwrap_or(self.rank)
    }

    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        (self.unit()..=self.rank).step_by(self.unit())
    }

    pub fn adapts(&self, part: Part, layer: Layer, path: &str) -> bool {
        let is_named = self.layer_names.is_empty() || self.layer_names.iter().any(|name| names_layer(name, path));
        match part {
            Part::Denoiser => is_named && self.filter.passes(path) && self.denoiser_layers.contains(&layer),
            Part::TextEncoder(_) if layer == Layer::T5 => self.adapts_t5,
            Part::TextEncoder(_) => self.encoder_layers.contains(&layer),
        }
    }

    /// `None` for a layer that gets no adapter.
    pub fn rank_of(&self, block: Option<Block>, is_large_convolution: bool) -> Option<Rank> {
        let usual =
            if is_large_convolution { self.convolutions } else { Some(Rank { rank: self.rank, alpha: self.alpha }) };
        let own = &self.block_ranks[usize::from(is_large_convolution)];
        let Some(place) = block.and_then(Block::place) else { return usual };
        let rank = own.ranks.get(place).map(|&rank| rank as usize).or(usual.map(|usual| usual.rank))?;
        let alpha = own.alphas.get(place).map_or(usual.map_or(1.0, |usual| usual.alpha), |&alpha| alpha as f32);
        (rank > 0).then_some(Rank { rank, alpha: if alpha == 0.0 { rank as f32 } else { alpha } })
    }

    /// The last step in which `part` trains, if it stops early.
    pub fn last_step(&self, part: Part) -> Option<usize> {
        match part {
            Part::Denoiser => None,
            Part::TextEncoder(index) => self.encoder_stops[index.min(MOST_ENCODERS - 1)].map(|stop| stop.steps(1)),
        }
    }

    /// Zero for a part that gets no adapter.
    pub fn lr(&self, part: Part) -> f64 {
        match part {
            Part::Denoiser => self.denoiser_lr,
            Part::TextEncoder(index) => self.encoder_lrs[index.min(self.encoder_lrs.len() - 1)],
        }
    }

    /// What a block's learning rate is multiplied by.
    pub fn block_weight(&self, block: Block) -> f64 {
        let weight = self.block_weights[block.stage].as_ref().map(|weights| weights.of(block));
        weight.map_or(1.0, |weight| if weight > self.least_block_weight { weight } else { 0.0 })
    }

    /// What LoRA+ multiplies the learning rate of a module's second factor by.
    pub fn boost(&self, part: Part) -> f64 {
        self.boosts[usize::from(!matches!(part, Part::Denoiser))]
    }

    pub fn starting_from(&self, start: Option<(PathBuf, bool)>) -> Self {
        Self { start, ..self.clone() }
    }

    /// Gives `USUAL_LAYERS` its meaning, and refuses what the plan asks of a model that has only these `blocks`, and
    /// so many text `encoders` that can train.
    pub fn fit(
        &mut self,
        usual_layers: &str,
        blocks: &[Block],
        encoders: usize,
        has_t5: bool,
        problems: &mut Problems,
    ) {
        let names = self
            .layer_names
            .iter()
            .flat_map(|name| (if name == USUAL_LAYERS { usual_layers } else { name }).split(','));
        self.layer_names = names.map(str::to_owned).collect();
        if self.adapts_t5 && self.lr(Part::TextEncoder(1)) > 0.0 && !has_t5 {
            problems.refuse("network_args", "network_args holds train_t5xxl, and this model has no T5. Remove it.");
        }
        let [_, second, third] = self.encoder_stops.map(|stop| stop.map(|own| own.steps(1)));
        if encoders < MOST_ENCODERS && (self.encoder_lrs.len() == MOST_ENCODERS || second != third) {
            problems.refuse("text_encoder_lr", "text_encoder_lr or stop_text_encoder_after_* has a third value, and this model has no third text encoder that trains. Give one or two.");
        }
        self.block_ranks.iter().for_each(|ranks| ranks.check(blocks, problems));
        if !self.block_lrs.is_empty() && !blocks.iter().any(|block| (block.stage, block.count) == (1, 3)) {
            problems.refuse("block_lr", "block_lr is for SDXL. Remove it, and see down_lr_weight in docs/adapters.md.");
        }
        for (stage, name) in Block::ARGUMENTS.into_iter().enumerate() {
            match (&self.block_weights[stage], blocks.iter().find(|block| block.stage == stage)) {
                (Some(_), None) => problems
                    .add(format!("In network_args, {name} is for blocks that this model does not have. Remove it.")),
                (Some(BlockWeights::Chosen(runs)), Some(&Block { count, .. }))
                    if runs.iter().any(|run| *run.end() >= count) =>
                {
                    problems.add(format!(
                        "In network_args, {name} names a block past the last: this model has {count}, numbered from 0."
                    ));
                }
                _ => {}
            }
        }
    }

    /// The learning rate that the metrics show: the denoiser's, if it trains.
    pub fn main_lr(&self) -> f64 {
        [self.denoiser_lr].iter().chain(&self.encoder_lrs).copied().find(|&lr| lr > 0.0).unwrap_or(0.0)
    }
}

/// As PEFT matches its target modules.
pub fn names_layer(name: &str, path: &str) -> bool {
    path.strip_suffix(name).is_some_and(|before| before.ends_with('.'))
}

impl Preset {
    /// The layers of the denoiser and of the text encoders, and whether large convolutions count.
    fn layers(self) -> (&'static [Layer], &'static [Layer], bool) {
        use Layer::{Attention, Ends, Resnet, TimeEmbedding, Transformer};
        const TRANSFORMERS: &[Layer] = &[Attention, Transformer];
        const ALL: &[Layer] = &[Attention, Transformer, Resnet, TimeEmbedding, Ends];
        match self {
            Self::Full => (ALL, TRANSFORMERS, true),
            Self::FullLinear => (ALL, TRANSFORMERS, false),
            Self::AttentionAndMlp | Self::Ia3 => (TRANSFORMERS, TRANSFORMERS, false),
            Self::Attention => (&[Attention], &[Attention], false),
            Self::Unet => (ALL, &[], true),
            Self::UnetTransformers => (TRANSFORMERS, &[], false),
            Self::UnetConvolutions => (&[Resnet, Ends], &[], true),
        }
    }
}

/// Arguments that are not built, and that GUIs always write.
const UNBUILT: [&str; 7] =
    ["split_qkv", "use_scalar", "bypass_mode", "rs_lora", "unbalanced_factorization", "constraint", "disable_conv_cp"];

fn form(module: NetworkModule, arguments: &mut Arguments) -> Form {
    let algorithm = match module {
        NetworkModule::Lora
        | NetworkModule::Dylora
        | NetworkModule::ControlNet
        | NetworkModule::Lllite
        | NetworkModule::Full => Algorithm::Lora,
        NetworkModule::Loha => Algorithm::Loha,
        NetworkModule::Lokr => Algorithm::Lokr,
        NetworkModule::Lycoris => arguments.take("algo").unwrap_or(Algorithm::Lora),
    };
    let mut form = Form {
        algorithm,
        tucker: false,
        dora_on_output: None,
        is_axis_chosen: false,
        factor: None,
        decompose_both: false,
        full_matrix: false,
        rescales: false,
        on_input: false,
        has_ia3_layers: false,
    };
    if module != NetworkModule::Dylora {
        let is_lokr = algorithm == Algorithm::Lokr;
        let [tucker, cp, conv_cp, dora] = ["use_tucker", "use_cp", "use_conv_cp", "dora_wd"].map(|name| {
            arguments.take_if(name, !algorithm.reads_weight(), "but for a LoRA, a LoHa or a LoKr").unwrap_or(false)
        });
        let is_oft = matches!(algorithm, Algorithm::Oft | Algorithm::Boft);
        let rescales = arguments.take_if("rescaled", is_oft, "but for an OFT or a BOFT").unwrap_or(false);
        let on_input = arguments.take_if("train_on_input", algorithm == Algorithm::Ia3, "but for an (IA)³");
        let [both, full] = ["decompose_both", "full_matrix"]
            .map(|name| arguments.take_if(name, is_lokr, "but for a LoKr").unwrap_or(false));
        let on_output = arguments.take_if("wd_on_output", dora, "without dora_wd");
        arguments.drop_if("factor", "-1");
        let factor = arguments.take_if::<Count>("factor", is_lokr, "but for a LoKr").map(|factor| factor.0);
        form = Form {
            algorithm,
            tucker: tucker || cp || conv_cp,
            dora_on_output: dora.then_some(on_output.unwrap_or(false)),
            is_axis_chosen: on_output.is_some(),
            factor,
            decompose_both: both,
            full_matrix: full,
            rescales,
            on_input: on_input.unwrap_or(false),
            ..form
        };
    }
    form
}

impl Options {
    fn dropout(&self, module: NetworkModule, form: Form, arguments: &mut Arguments) -> Dropout {
        let is_lycoris = module == NetworkModule::Lycoris;
        let has_neurons =
            !is_lycoris && form.algorithm == Algorithm::Lora && form.dora_on_output.is_none() && !form.tucker;
        let without = "for LyCORIS, LoHa, LoKr, DoRA and Tucker modules. Use rank_dropout or module_dropout";
        let own = arguments.take_if::<f64>("dropout", has_neurons, without).filter(|&chance| chance > 0.0);
        let when = When::holds(has_neurons, without).and(When::holds(own.is_none(), "beside dropout in network_args"));
        let shared = self.adapter.network_dropout.read_if(when);
        let rank = arguments.take("rank_dropout").unwrap_or(0.0);
        let rescales =
            arguments.take_if("rank_dropout_scale", is_lycoris && rank > 0.0, "without LyCORIS's rank_dropout");
        Dropout {
            neuron: if has_neurons { own.unwrap_or(shared) } else { 0.0 },
            rank,
            module: arguments.take("module_dropout").unwrap_or(0.0),
            lycoris_rescales: is_lycoris.then_some(rescales.unwrap_or(false)),
        }
    }

    fn encoder_stops(&self, problems: &mut Problems) -> [Option<Length>; MOST_ENCODERS] {
        let read = |counts: &Tracked<Vec<u64>>, need: fn(usize) -> Need| {
            let first = counts.iter().copied().filter(|&count| count > 0).min().unwrap_or(0) as usize;
            counts.read_if(When::from(Need::TrainedTextEncoder).and(need(first.saturating_add(1))))
        };
        let steps = read(&self.adapter.stop_text_encoder_after_steps, Need::Steps);
        let epochs = read(&self.adapter.stop_text_encoder_after_epochs, Need::Epochs);
        if steps.len().max(epochs.len()) > MOST_ENCODERS {
            problems
                .add("stop_text_encoder_after_steps and stop_text_encoder_after_epochs take at most three numbers.");
        }
        std::array::from_fn(|index| {
            let own = |counts: &[u64]| {
                counts.get(index).or(counts.last()).map(|&count| count as usize).filter(|&count| count > 0)
            };
            if own(&steps).is_some() && own(&epochs).is_some() {
                let why = "stop_text_encoder_after_steps and stop_text_encoder_after_epochs both stop an encoder. Remove one of them.";
                problems.refuse("stop_text_encoder_after_steps", why);
            }
            own(&steps).map(Length::Steps).or(own(&epochs).map(Length::Epochs))
        })
    }

    /// The adapter to go on from, and whether it decides the modules and their ranks.
    fn start(&self) -> Option<(PathBuf, bool)> {
        let path = self.adapter.network_weights.read().or(self.adapter.controlnet_model_name_or_path.read());
        let when = When::holds(path.is_some(), "without network_weights").and(self.without_control());
        let decides = self.adapter.dim_from_weights.read_if(when);
        path.map(|path| (path, decides))
    }

    pub(super) fn network(&self, problems: &mut Problems) -> NetworkPlan {
        self.check_control(problems);
        self.check_full(problems);
        let module = self.module();
        let block_lrs = self.block_lrs(problems);
        let start = self.start();
        let is_decided = start.as_ref().is_some_and(|&(_, decides)| decides);
        let shaped = self.with_modules().and(When::holds(!is_decided, "under dim_from_weights"));
        let filter = self.layer_filter(problems);
        let encoder_stops = self.encoder_stops(problems);
        let items = self.adapter.network_args.read();
        let mut arguments = Arguments::new("network_args", &items, problems);
        for name in ["dora_wd", "use_tucker", "dropout"] {
            if module == NetworkModule::Lora && arguments.is_on(name) {
                arguments.note(format!("{name} has its effect, where kohya's networks.lora would train a plain LoRA."));
            }
        }
        let dynamic_unit =
            (module == NetworkModule::Dylora).then(|| arguments.take::<Count>("unit").map_or(1, |unit| unit.0));
        let mut form = form(module, &mut arguments);
        let has_rank = When::holds(form.algorithm != Algorithm::Ia3, "for an (IA)³");
        let has_alpha =
            When::holds(!matches!(form.algorithm, Algorithm::Oft | Algorithm::Boft), "for an OFT or a BOFT");
        let shaped = shaped.and(has_rank);
        let rank = self.adapter.network_dim.read_if(&shaped).map_or(4, |rank| rank.0);
        let alpha = self.adapter.network_alpha.read_if(shaped.and(has_alpha));
        let with_alpha =
            |rank: usize, alpha: f64| Rank { rank, alpha: if alpha == 0.0 { rank as f32 } else { alpha as f32 } };
        let adapts_norms = arguments.take_if("train_norm", module == NetworkModule::Lycoris, "but for lycoris.kohya");

        let block_ranks = match module {
            NetworkModule::Lora => BlockRanks::ARGUMENTS.map(|names| BlockRanks::take(names, &mut arguments)),
            _ => Default::default(),
        };
        let conv_rank = arguments.take::<Option<Count>>("conv_dim");
        let has_resnets = conv_rank.is_some() || !block_ranks[1].ranks.is_empty();
        let conv_alpha = arguments.take_if(
            "conv_alpha",
            conv_rank.map_or(module == NetworkModule::Lycoris, |rank| rank.is_some()),
            "without conv_dim",
        );
        let (denoiser_layers, encoder_layers, convolutions) = if module == NetworkModule::Lycoris {
            let preset = arguments.take("preset").unwrap_or(Preset::Full);
            form.has_ia3_layers = preset == Preset::Ia3;
            let (denoiser, encoders, large) = preset.layers();
            let conv_rank = conv_rank.unwrap_or(Some(Count(rank))).filter(|_| large);
            (denoiser, encoders, conv_rank.map(|rank| with_alpha(rank.0, conv_alpha.unwrap_or(alpha))))
        } else {
            let (transformers, ..) = Preset::AttentionAndMlp.layers();
            let denoiser =
                if has_resnets { &[Layer::Attention, Layer::Transformer, Layer::Resnet] } else { transformers };
            (denoiser, transformers, conv_rank.flatten().map(|rank| with_alpha(rank.0, conv_alpha.unwrap_or(1.0))))
        };

        let names = self.adapter.lora_layers.read();
        let names = names.iter().flat_map(|names| names.split(',')).map(str::trim);
        let layer_names: Vec<_> = names.filter(|name| !name.is_empty()).map(str::to_owned).collect();
        let encoder_layers = if layer_names.is_empty() { encoder_layers } else { Preset::Attention.layers().1 };
        let (denoiser_layers, convolutions) = if layer_names.is_empty() && !filter.chooses() {
            (denoiser_layers, convolutions)
        } else {
            (Preset::Full.layers().0, convolutions.or(Some(with_alpha(rank, alpha))))
        };

        let dropout = self.dropout(module, form, &mut arguments);
        let [shared_boost, own_boosts @ ..] =
            ["loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio"]
                .map(|name| arguments.take::<f64>(name).filter(|&ratio| ratio > 0.0));
        let kinds = arguments.take("train_blocks").unwrap_or(BlockKinds::All);
        let block_weights = std::array::from_fn(|stage| {
            if stage < Block::DOUBLE {
                return arguments.take(Block::ARGUMENTS[stage]);
            }
            let chosen = arguments.take(Block::ARGUMENTS[stage]).and_then(|Chosen(runs)| runs);
            let other = if stage == Block::DOUBLE { BlockKinds::Single } else { BlockKinds::Double };
            (kinds == other).then(Vec::new).or(chosen).map(BlockWeights::Chosen)
        });
        let adapts_t5 = arguments.take("train_t5xxl").unwrap_or(false);
        let least_block_weight = arguments.take("block_lr_zero_threshold").unwrap_or(0.0);
        arguments.pass_over(&["verbose"]);
        arguments.finish(module, &UNBUILT);

        let plan = NetworkPlan {
            module: module.to_string(),
            arguments: arguments::pairs(&items).map(|(name, value)| (name.into(), value.into())).collect(),
            control: self.control(),
            is_full: self.is_full(),
            block_lrs,
            tokens: self.tokens(),
            share: self.adapter.train_transformer_frac.read().0,
            form,
            adapts_norms: adapts_norms.unwrap_or(false),
            own_kind: None,
            rank,
            alpha: with_alpha(rank, alpha).alpha,
            convolutions,
            dynamic_unit,
            dropout,
            max_norm: Some(self.adapter.scale_weight_norms.read() as f32).filter(|&norm| norm > 0.0),
            start,
            layer_names,
            filter,
            encoder_stops,
            keeps_parts_apart: encoder_stops.iter().any(Option::is_some)
                || self.optimizer.optimizer_type.0 == OptimizerKind::ProdigyPlus,
            block_ranks,
            denoiser_layers,
            encoder_layers,
            adapts_t5,
            denoiser_lr: self.denoiser_lr(),
            encoder_lrs: self.text_adapter_lrs(),
            boosts: own_boosts.map(|boost| boost.or(shared_boost).unwrap_or(1.0)),
            block_weights,
            least_block_weight,
        };
        self.check_network(&plan, problems);
        self.check_tokens(plan.share, adapts_t5, problems);
        plan
    }

    fn check_network(&self, plan: &NetworkPlan, problems: &mut Problems) {
        if !plan.rank.is_multiple_of(plan.unit()) {
            problems.refuse(
                "network_dim",
                format!(
                    "network_dim ({}) must be a multiple of the unit in network_args ({}). Change one of them.",
                    plan.rank,
                    plan.unit()
                ),
            );
        }
        if plan.form.algorithm != Algorithm::Lokr
            && plan.rank.max(plan.convolutions.map_or(0, |own| own.rank)) > MOST_RANK
        {
            problems.refuse(
                "network_dim",
                format!("network_dim and conv_dim must be at most {MOST_RANK}, except for a LoKr. Lower them."),
            );
        }
        if self.optimizer.text_encoder_lr.len() > MOST_ENCODERS {
            problems.refuse(
                "text_encoder_lr",
                "text_encoder_lr lists more learning rates than there are text encoders. Give one for each.",
            );
        }
        if plan.main_lr() == 0.0 {
            problems.add("Nothing would train: every part has a learning rate of 0 or is left out. Check learning_rate and the network_train_*_only options.");
        }
        let Dropout { neuron, rank, module, .. } = plan.dropout;
        if neuron.max(rank).max(module) >= 1.0 {
            problems.refuse("network_dropout", "network_dropout, and the dropouts in network_args, must be under 1.");
        }
    }
}
