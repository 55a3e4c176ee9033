//! Tensors in files: reading them through a map, renaming them, fetching them and writing them.

mod copy;
mod folder;
mod fp8;
mod gguf;
mod hub;
mod key_map;
mod lineage;
mod location;
mod mapped;
mod packing;
mod peft;
mod quantised;
mod recipes;
mod spool;
mod stored;
mod tuned;
mod write;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use rayon::prelude::*;
use safetensors::{SafeTensorError, SafeTensors};
use sha2::{Digest, Sha256};

pub use copy::ModelCopy;
pub use folder::{CONFIG, INDEX, NETWORK_FILE, is_model_file, read_json};
pub use fp8::E4M3;
pub use gguf::ARCHITECTURE;
use hub::HubFile;
pub use hub::{HubDataset, UploadFile, Uploader, as_id as as_hub_id, cached_models};
pub use key_map::KeyMap;
pub use lineage::family_of_layers;
pub use location::Location;
use mapped::MappedFile;
pub use mapped::{Extent, survive_truncation};
pub use packing::{Packing, Scale, Scheme, Small};
pub use peft::{PEFT_SETTINGS, needed_peft_settings};
pub use quantised::PackedRows;
use recipes::Fault;
pub use spool::Spool;
pub use stored::{Stored, peak};
pub use tuned::TunedModel;
pub use write::{Export, HASH_KEY, Outline, Saved, encode, write_atomically};

use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::stamp::stamp;

/// Named tensors whose values have not been read.
#[derive(Clone, Default)]
pub struct Weights {
    /// What messages call them.
    pub origin: String,
    pub tensors: BTreeMap<String, Stored>,
    pub metadata: HashMap<String, String>,
    /// The `stamp` of each of their files.
    pub stamps: Vec<Option<String>>,
    pub files: Vec<Arc<MappedFile>>,
    /// Those of their files of which only the header has been downloaded. Their values read as zeros.
    pub pending: Vec<HubFile>,
}

impl Weights {
    /// Maps a safetensors or GGUF file and reads its header.
    pub fn open(path: &Path) -> Result<Self> {
        let map = MappedFile::open(path).map_err(|cause| Error::unreadable(path, cause))?;
        let mut own = Self { stamps: vec![stamp(path)], ..Self::read(map, &path.display().to_string())? };
        own.metadata.extend(peft::settings_beside(path)?.map(|settings| (PEFT_SETTINGS.to_owned(), settings)));
        Ok(own)
    }

    /// A file that is part of the program.
    pub fn built_in(origin: &str, bytes: &[u8]) -> Result<Self> {
        Self::read(MappedFile::hollow(bytes, 0).map_err(|cause| Error::unreadable(origin.as_ref(), cause))?, origin)
    }

    fn read(map: MappedFile, origin: &str) -> Result<Self> {
        let map = Arc::new(map);
        let mut own =
            Self { origin: origin.to_owned(), stamps: vec![None], files: vec![map.clone()], ..Self::default() };
        let read = if map.starts_with(gguf::MAGIC) {
            gguf::read(&map).map(|contents| (own.tensors, own.metadata) = contents)
        } else {
            let (length, header) = SafeTensors::read_metadata(&map).map_err(|cause| diagnose(origin, &map, &cause))?;
            for (name, info) in header.tensors() {
                let (start, end) = info.data_offsets;
                let extent = Extent::new(map.clone(), 8 + length + start, end - start);
                own.tensors.insert(name, Stored::mapped(extent, info.dtype, info.shape.clone()));
            }
            own.metadata = header.metadata().clone().unwrap_or_default();
            recipes::fold(&mut own.tensors, own.metadata.get("_quantization_metadata"))
        };
        match read {
            Ok(()) => Ok(own),
            Err(Fault::Damaged(what)) => Err(own.problem(&what)),
            Err(Fault::Unknown(format)) => Err(Error::input(format!(
                "{origin} is quantised as {format}, which lorakiln does not read. Choose its fp16, bf16, fp8 or int8 file, or a GGUF such as Q8_0 or Q4_K."
            ))),
        }
    }

    /// Fetches what is `pending`. The files must then be opened again.
    pub fn download(&self, progress: &dyn Progress) -> Result<()> {
        self.pending.iter().try_for_each(|file| file.repository.fetch(&file.name, progress).map(drop))
    }

    pub fn pending_bytes(&self) -> u64 {
        let files = self.pending.iter().map(|file| ((&file.repository.id, &file.name), file.bytes));
        BTreeMap::from_iter(files).into_values().sum()
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.path())
    }

    /// The formats of those that are quantised.
    pub fn quantisations(&self) -> BTreeSet<&'static str> {
        self.tensors.values().filter_map(Stored::quantisation).collect()
    }

    /// Fails if another program has written to their files. What was read from those may be anything.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| file.check_unchanged())?;
        mapped::check_no_lost_pages()
    }

    /// Random fp16 weights for a layout of lines such as `name<TAB>320x4x3x3`. Further fields do not count.
    pub fn random(origin: &str, layout: &str) -> Self {
        let shapes = layout.lines().map(|line| {
            let mut fields = line.split('\t');
            let name = fields.next().unwrap_or_default().to_owned();
            (name, fields.next().unwrap_or_default().split('x').filter_map(|side| side.parse().ok()).collect())
        });
        Self::random_of_shapes(origin, shapes)
    }

    pub fn random_of_shapes(origin: &str, shapes: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        let tensors = shapes.into_iter().enumerate().map(|(index, (name, shape))| {
            let is_gain = ["weight", "scale", "gamma", "running_var"].iter().any(|ending| name.ends_with(ending));
            (name, Stored::random(index, shape, is_gain))
        });
        Self { origin: origin.to_owned(), tensors: tensors.collect(), ..Self::default() }
    }

    pub fn get(&self, name: &str) -> Result<&Stored> {
        let stored = self.tensors.get(name).ok_or_else(|| self.problem(&format!("has no tensor {name}")))?;
        let refusal = |cause| Error::input(format!("{} holds {name} {cause}. Choose another file.", self.origin));
        stored.check().map_err(refusal)?;
        Ok(stored)
    }

    /// The tensors whose names start with `prefix`.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Stored)> {
        self.tensors.range(prefix.to_owned()..).take_while(move |(name, _)| name.starts_with(prefix))
    }

    pub fn has(&self, prefix: &str) -> bool {
        self.under(prefix).next().is_some()
    }

    /// The length of the list `list.0`, `list.1` and so on.
    pub fn count(&self, list: &str) -> usize {
        (0..).take_while(|index| self.has(&format!("{list}.{index}."))).count()
    }

    /// Gives each tensor the name that `rename` returns, and leaves out those that get none.
    pub fn renamed(self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let tensors = self.tensors.into_iter().filter_map(|(name, stored)| Some((rename(&name)?, stored)));
        Self { tensors: tensors.collect(), ..self }
    }

    /// The tensors under `prefix`, by the rest of their names.
    pub fn without_prefix(&self, prefix: &str) -> Self {
        let tensors = self.under(prefix).map(|(name, stored)| (name[prefix.len()..].to_owned(), stored.clone()));
        Self {
            origin: self.origin.clone(),
            tensors: tensors.collect(),
            metadata: self.metadata.clone(),
            stamps: self.stamps.clone(),
            files: self.files.clone(),
            pending: self.pending.clone(),
        }
    }

    pub fn joined<'a>(mut self, others: impl IntoIterator<Item = &'a Self>) -> Self {
        for other in others {
            self.tensors.extend(other.tensors.clone());
            self.stamps.extend(other.stamps.clone());
            self.files.extend(other.files.clone());
            self.pending.extend(other.pending.clone());
        }
        self
    }

    /// It reads every value.
    pub fn content_hash(&self) -> String {
        let of_tensor = |(name, stored): (&String, &Stored)| {
            let hash =
                Sha256::new_with_prefix(name).chain_update(stored.outline()).chain_update(stored.bytes()).finalize();
            stored.release();
            hash.to_vec()
        };
        format!("{:x}", Sha256::digest(self.tensors.par_iter().map(of_tensor).collect::<Vec<_>>().concat()))
    }

    /// A number that tensor shapes do not tell, if the header's metadata gives it.
    pub fn number<T: FromStr + PartialOrd + Default>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &String| {
            let value = text.parse().ok().filter(|value| *value > T::default());
            value
                .ok_or_else(|| self.problem(&format!("gives lorakiln.{name} as {text:?}, which is no positive number")))
        };
        self.metadata.get(&format!("lorakiln.{name}")).map(parse).transpose()
    }

    /// Whether its ModelSpec header says that the model predicts velocity.
    pub fn declares_velocity(&self) -> bool {
        self.metadata.get("modelspec.prediction_type").is_some_and(|kind| kind.trim().starts_with(['v', 'V']))
    }

    /// Models tuned from one another have the same header, and differ in nearly every tensor.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for (name, stored) in self.tensors.iter().step_by(16) {
            hash.update(name);
            hash.update(&stored.bytes()[..stored.bytes().len().min(1024)]);
            stored.release();
        }
        format!("{:x}", hash.finalize())
    }

    pub fn problem(&self, what: &str) -> Error {
        Error::input(format!("{} {what}. Download it again, or choose another file.", self.origin))
    }
}

/// Says what a file is, when it is not whole safetensors.
fn diagnose(origin: &str, bytes: &[u8], cause: &SafeTensorError) -> Error {
    let is_cut_short = bytes.get(8) == Some(&b'{')
        && matches!(cause, SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength);
    let what = match bytes {
        _ if is_cut_short => "is incomplete: its size is not what its header says. Download it again".to_owned(),
        _ if matches!(cause, SafeTensorError::HeaderTooLarge) && bytes.get(8) == Some(&b'{') => {
            "has a header of over 100 MB, which is the limit. Download it again".to_owned()
        }
        [] => "is empty. Download it again".to_owned(),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 0x8a | b'}' | 0x95, ..] => {
            "is a PyTorch pickle, which can run code and is never opened. Download its .safetensors version, or \
             convert it with ComfyUI's Save Checkpoint node"
                .to_owned()
        }
        _ if bytes.starts_with(b"version https://git-lfs") => "is a Git LFS pointer. Run `git lfs pull`".to_owned(),
        [b'<', ..] => "is a web page, not a model. Download it again, signed in if the site asks for that".to_owned(),
        _ => format!("is not a safetensors file ({cause}). Download it again, or choose another file"),
    };
    Error::input(format!("{origin} {what}."))
}

/// Text that is built into the program.
pub fn unpack(gzip: &[u8]) -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(gzip).read_to_string(&mut text).expect("built-in text is whole");
    text
}
