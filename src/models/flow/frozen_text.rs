//! Text encoders that never train, and never stay on the device. Their outputs wait in a file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::rc::Rc;

use super::ReadText;
use crate::config::cache_folder;
use crate::error::{Error, Result};
use crate::models::layerwise::Tokens;
use crate::models::{KnownTexts, Wording};
use crate::nn::{Loader, Step};
use crate::ops::Var;
use crate::precision::Role;

/// Texts for which each layer is loaded once. Their outputs are in the host's memory meanwhile.
const TOGETHER: usize = 16;

pub trait TextEncoders {
    /// For each text, what `ReadText` gives. In a rehearsal each is as long as a text can be.
    fn encode(&self, loader: &Loader, texts: &[&str]) -> Result<Vec<Vec<Tokens>>>;
    /// Whether `text` has more tokens than they read.
    fn truncates(&self, text: &str) -> bool;
}

/// Where a text's outputs start in the file, and those without their values.
type Entry = (u64, Vec<Tokens>);

pub struct FrozenText {
    encoders: Rc<dyn TextEncoders>,
    loader: Loader,
    /// It has no name, so it is gone when the run ends. A rehearsal has none.
    file: Option<File>,
    cached: HashMap<String, Entry>,
}

fn failure(cause: io::Error) -> Error {
    Error::Run(format!(
        "The text encoders' outputs cannot be kept in {}: {cause}. Free some space, or set LORAKILN_CACHE_DIR.",
        cache_folder().display()
    ))
}

impl FrozenText {
    /// It encodes the `known` texts now, and any other each time that it is read.
    pub fn new(encoders: Rc<dyn TextEncoders>, loader: &Loader, known: KnownTexts) -> Result<Self> {
        let create = || fs::create_dir_all(cache_folder()).and_then(|()| tempfile::tempfile_in(cache_folder()));
        let file =
            (!known.texts.is_empty() && !loader.device.is_rehearsal()).then(create).transpose().map_err(failure)?;
        let (loader, mut cached, mut end) = (loader.afresh(), HashMap::new(), 0);
        known.encode(TOGETHER, |texts| {
            let texts = Vec::from_iter(texts.iter().map(Wording::text));
            for (&text, mut outputs) in texts.iter().zip(encoders.encode(&loader.afresh(), &texts)?) {
                let values = Vec::from_iter(outputs.iter_mut().flat_map(|tokens| std::mem::take(&mut tokens.values)));
                file.iter().try_for_each(|mut file| file.write_all(bytemuck::cast_slice(&values))).map_err(failure)?;
                cached.insert(text.to_owned(), (end, outputs));
                end += size_of_val(&values[..]) as u64;
            }
            Ok(())
        })?;
        loader.device.release_unused().map(|()| Self { encoders, loader, file, cached })
    }

    fn restore(&self, (start, outputs): &Entry) -> io::Result<Vec<Tokens>> {
        let mut outputs = outputs.clone();
        if let Some(mut file) = self.file.as_ref() {
            file.seek(SeekFrom::Start(*start))?;
            for Tokens { rows, width, values } in &mut outputs {
                values.resize(*rows * *width, 0.0);
                file.read_exact(bytemuck::cast_slice_mut(values))?;
            }
        }
        Ok(outputs)
    }
}

impl ReadText for FrozenText {
    fn read<'m>(&'m self, _: &Step<'_, 'm>, text: &Wording) -> Result<Vec<Var>> {
        let outputs = match self.cached.get(text.text()) {
            Some(entry) => self.restore(entry).map_err(failure)?,
            None => self.encoders.encode(&self.loader.afresh(), &[text.text()])?.remove(0),
        };
        let wide = self.loader.policy.activations(Role::Wide);
        Ok(outputs.iter().map(|tokens| tokens.upload(&self.loader.device, wide)).collect())
    }
}
