//! Resizes a LoRA to a lower rank: a DyLoRA to its first components, and any other to its strongest.

use std::collections::HashMap;

use nalgebra::{DMatrix, SVD, SymmetricEigen};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::contents::{Contents, PEFT_SETTINGS, SavedModule};
use super::module::components;
use super::names::{ALPHA, KOHYA_PAIR};
use crate::device::DType;
use crate::error::{Error, Result};
use crate::weights::{Export, HASH_KEY, Saved, Weights};

/// The metadata that holds `Trained`.
const RESIZED_FROM: &str = "lorakiln.cut_from";
const RANK: &str = "ss_network_dim";
const ARGUMENTS: &str = "ss_network_args";

/// The ranks before any resize. A DyLoRA's convolutions take their share of these, so that two resizes equal one.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Trained {
    rank: usize,
    conv_rank: Option<usize>,
}

/// A file's bytes, and what was lost.
pub struct Resized {
    pub bytes: Vec<u8>,
    pub modules: usize,
    pub from_rank: usize,
    /// `None` for a DyLoRA, whose truncation is exact.
    pub kept: Option<Kept>,
    pub warning: Option<String>,
}

/// Shares of the squared norm of the change to the weights.
#[derive(Serialize)]
pub struct Kept {
    pub overall: f64,
    pub least: f64,
    pub least_module: String,
}

/// A module's change to its weight is `scale * up * down`.
struct Pair {
    down: DMatrix<f64>,
    up: DMatrix<f64>,
    scale: f64,
}

/// A module after the resize.
struct Shortened {
    tensors: Vec<Saved>,
    /// The squared norm of its change, after and before; zero for a DyLoRA.
    squares: [f64; 2],
}

impl Pair {
    fn read(file: &Contents, module: &SavedModule) -> Result<Self> {
        let matrix = |ending: &str| {
            let name = module.tensors[ending].0;
            let stored = file.weights.get(name)?;
            let values = stored.to_vec();
            let rows = stored.shape.first().copied().unwrap_or(1);
            if !values.iter().all(|value| value.is_finite()) {
                return Err(file.weights.problem(&format!("holds {name}, which is not finite")));
            }
            Ok(DMatrix::from_row_iterator(rows, values.len() / rows, values.into_iter().map(f64::from)))
        };
        let down = matrix(KOHYA_PAIR[0])?;
        let up = matrix(KOHYA_PAIR[1])?;
        if up.ncols() != down.nrows() || KOHYA_PAIR.iter().any(|ending| module.tensors[ending].1.shape.len() < 2) {
            return Err(file.weights.problem(&format!("holds {}, whose two matrices do not fit", module.name)));
        }
        let scale = file.alpha(module)?.map(|alpha| f64::from(alpha) / down.nrows() as f64);
        Ok(Self { down, up, scale: scale.or(module.peft_scale.map(f64::from)).unwrap_or(1.0) })
    }

    /// What a DyLoRA computes at `rank`: its first components, at the scale alpha / `rank`.
    fn first(self, rank: usize) -> Self {
        let scale = self.scale * self.down.nrows() as f64 / rank as f64;
        Self { down: self.down.rows(0, rank).into(), up: self.up.columns(0, rank).into(), scale }
    }

    /// The nearest change of `rank`, and the singular values of the whole one. With up = Q R and downᵀ = P S for
    /// orthonormal Q and P, those are the values of the small R Sᵀ, so the change itself is never built.
    fn strongest(self, rank: usize) -> (Self, Vec<f64>) {
        let root = |gram: DMatrix<f64>| {
            let SymmetricEigen { eigenvalues, eigenvectors } = gram.symmetric_eigen();
            DMatrix::from_diagonal(&eigenvalues.map(|value| value.max(0.0).sqrt())) * eigenvectors.transpose()
        };
        let r = root(self.up.transpose() * &self.up);
        let s = root(&self.down * self.down.transpose());
        let SVD { u, v_t, singular_values: values } = (&r * s.transpose()).svd(true, true);
        let (left, right) = u.zip(v_t).expect("both sides were asked for");
        // Each side gets the root of each value. One that is only rounding, as in a narrow layer, becomes zero.
        let shares =
            values.rows(0, rank).map(|value| if value > 1e-7 * values[0] { value.sqrt().recip() } else { 0.0 });
        let shares = DMatrix::from_diagonal(&shares);
        let up = self.up * (&shares * right.rows(0, rank) * s).transpose();
        let down = shares * left.columns(0, rank).transpose() * r * self.down;
        (Self { down, up, scale: self.scale }, values.iter().map(|value| value * self.scale).collect())
    }

    /// Under the names of `module`. Its alpha stays as it is, and `up` takes what that leaves of the scale.
    fn saved(self, module: &SavedModule, alpha: Option<f32>) -> Vec<Saved> {
        let rank = self.down.nrows();
        let given = alpha.map_or(1.0, |alpha| f64::from(alpha) / rank as f64);
        let up = self.up * if given == 0.0 { 1.0 } else { self.scale / given };
        let factors = [self.down, up].into_iter().enumerate().map(|(axis, matrix)| {
            let (name, stored) = module.tensors[KOHYA_PAIR[axis]];
            let mut shape = stored.shape.clone();
            shape[axis] = rank;
            Saved { name: name.into(), shape, values: matrix.transpose().iter().map(|&value| value as f32).collect() }
        });
        let alpha = module.tensors.get(ALPHA).zip(alpha);
        let alpha = alpha.map(|(&(name, stored), alpha)| Saved {
            name: name.into(),
            shape: stored.shape.clone(),
            values: vec![alpha],
        });
        factors.chain(alpha).collect()
    }
}

/// Whether each rank of it was trained to work alone. kohya's DyLoRA has the same name, and is not.
pub fn is_dylora(metadata: &HashMap<String, String>) -> bool {
    metadata.contains_key("lorakiln.format")
        && metadata.get("ss_network_module").is_some_and(|module| module == "networks.dylora")
}

fn check_plain(file: &Contents) -> Result<()> {
    let is_foreign = |ending: &str| ending != ALPHA && !KOHYA_PAIR.contains(&ending);
    let what = file.modules.iter().find_map(|module| match module.kind().as_deref() {
        _ if !file.is_adapter() => Some("is no adapter".to_owned()),
        Some("LoRA" | "LoCon") => {
            let (_, (name, _)) = module.tensors.iter().find(|(ending, _)| is_foreign(ending))?;
            Some(format!("holds {name}, which resizing would lose"))
        }
        Some(kind) => Some(format!("holds {kind} modules, which are not the product of two thin matrices")),
        None => Some(format!("holds {}, which is no whole LoRA module", module.name)),
    });
    match what.or(file.modules.is_empty().then(|| "holds no tensors".to_owned())) {
        Some(what) => Err(Error::input(format!(
            "{} {what}. Only a plain LoRA, LoCon or DyLoRA can be resized; train any other kind again at the lower rank.",
            file.weights.origin
        ))),
        None => Ok(()),
    }
}

pub fn resize(weights: &Weights, rank: usize) -> Result<Resized> {
    let file = Contents::of(weights);
    let metadata = &weights.metadata;
    check_plain(&file)?;
    let highest = |kernels: &[bool]| {
        file.modules.iter().filter(|module| kernels.contains(&module.has_kernel())).filter_map(SavedModule::rank).max()
    };
    let dynamic_rank = metadata.get(RANK).and_then(|rank| rank.parse().ok()).filter(|_| is_dylora(metadata));
    let from_rank = dynamic_rank.or(highest(&[false, true])).unwrap_or(0);
    if rank > from_rank {
        return Err(Error::input(format!("--rank is {rank}, but {} has rank {from_rank}. Lower it.", weights.origin)));
    }
    let earlier = metadata.get(RESIZED_FROM).and_then(|text| serde_json::from_str::<Trained>(text).ok());
    let trained = earlier.filter(|trained| trained.rank >= from_rank);
    let trained = trained.unwrap_or(Trained { rank: from_rank, conv_rank: highest(&[true]) });

    let rank_of = |own: usize, has_kernel: bool| match trained.conv_rank.filter(|_| has_kernel && earlier.is_some()) {
        _ if dynamic_rank.is_none() => own.min(rank),
        Some(conv_rank) => components(conv_rank, (rank, trained.rank)).clamp(1, own),
        None => components(own, (rank, from_rank)),
    };
    let shorten = |module: &SavedModule| {
        let pair = Pair::read(&file, module)?;
        let rank = rank_of(pair.down.nrows(), module.has_kernel());
        let (pair, values) = if dynamic_rank.is_some() { (pair.first(rank), Vec::new()) } else { pair.strongest(rank) };
        let squares = [rank, values.len()].map(|count| values.iter().take(count).map(|value| value * value).sum());
        Ok(Shortened { tensors: pair.saved(module, file.alpha(module)?), squares })
    };
    let shortened: Vec<_> = file.modules.par_iter().map(shorten).collect::<Result<_>>()?;
    let kept = dynamic_rank.is_none().then(|| kept(&file.modules, &shortened));

    let mut dtypes = file.modules.iter().map(|module| module.tensors[KOHYA_PAIR[0]].1.dtype());
    let dtype = dtypes.next().filter(|&first| dtypes.all(|dtype| dtype == first)).unwrap_or(DType::F32);
    let export = Export::new(shortened.into_iter().flat_map(|module| module.tensors).collect(), dtype);
    let mut arguments: Option<Map<_, _>> = metadata.get(ARGUMENTS).and_then(|text| serde_json::from_str(text).ok());
    let unit = arguments.as_ref().and_then(|arguments| arguments.get("unit")?.as_str()?.parse().ok());
    let warning = unit.filter(|&unit| dynamic_rank.is_some() && !rank.is_multiple_of(unit)).map(|unit| {
        format!(
            "Rank {rank} was never trained alone: this DyLoRA drew multiples of {unit}. One of those will do better."
        )
    });
    if let Some((argument, own)) = arguments.as_mut().and_then(|all| all.get_mut("conv_dim")).zip(highest(&[true])) {
        *argument = rank_of(own, true).to_string().into();
    }

    let mut metadata = metadata.clone();
    // The scale is in the tensors now, and these hashes were of the old ones.
    metadata.retain(|key, _| ![PEFT_SETTINGS, "sshs_legacy_hash", "modelspec.hash_sha256"].contains(&key.as_str()));
    metadata.extend(arguments.map(|arguments| (ARGUMENTS.into(), Value::from(arguments).to_string())));
    metadata.extend([
        (
            RANK.into(),
            highest(&[false]).map_or(rank, |own| if kept.is_some() { own.min(rank) } else { rank }).to_string(),
        ),
        (RESIZED_FROM.into(), serde_json::json!(trained).to_string()),
        (HASH_KEY.into(), String::new()),
    ]);
    Ok(Resized { bytes: export.into_bytes(metadata)?, modules: file.modules.len(), from_rank, kept, warning })
}

fn kept(modules: &[SavedModule], shortened: &[Shortened]) -> Kept {
    let share = |[after, before]: [f64; 2]| if before > 0.0 { after / before } else { 1.0 };
    let totals = [0, 1].map(|index| shortened.iter().map(|module| module.squares[index]).sum());
    let shares = shortened.iter().zip(modules).map(|(own, module)| (share(own.squares), module.name));
    let (least, module) = shares.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((1.0, ""));
    Kept { overall: share(totals), least, least_module: module.to_owned() }
}
