//! A folder to work in, and ways to read what the program leaves there.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use image::metadata::Orientation;
use image::{DynamicImage, Rgb, RgbImage};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// Defines each test twice: `NAME::cpu`, and `NAME::gpu`, which `tests/run` includes where there is a GPU.
macro_rules! on_each_backend {
    ($(fn $name:ident($backend:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn on($backend: &str) $body

            #[test]
            fn cpu() {
                on("cpu");
            }

            #[test]
            #[ignore = "needs Vulkan or Metal"]
            fn gpu() {
                on("wgpu");
            }
        }
    )*};
}
pub(crate) use on_each_backend;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(name: &str) -> PathBuf {
    repository("tests/parity/fixtures").join(name)
}

/// A short LoRA run on the tiny model. Its paths are relative to a `Studio`.
const CONFIG: &str = r#"
    pretrained_model_name_or_path = "model.safetensors"
    train_data_dir = "img"
    output_dir = "out"
    resolution = 32
    network_dim = 4
    learning_rate = 1e-3
    max_train_steps = 2
    save_precision = "float"
    seed = 1
    backend = "cpu"
"#;

/// Flags under which the loss is soon not finite.
pub const DIVERGING: &str = "--optimizer_type SGD --learning_rate 1e30 --max_train_steps 50";

/// A temporary folder with the tiny model, `run.toml`, and four captioned images in `img/2_cat`.
pub struct Studio(TempDir);

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Studio {
    pub fn new() -> Self {
        let studio = Self(tempfile::tempdir().unwrap());
        studio.write("model.safetensors", fs::read(fixture("sdxl.safetensors")).unwrap());
        studio.write("run.toml", CONFIG);
        for index in 0..4 {
            // Each is mirrored in its own way, so that none is a copy of another.
            let mut image = DynamicImage::from(gradient(48 + 4 * index, 40));
            image.apply_orientation(Orientation::from_exif(index as u8 + 1).unwrap());
            image.save(studio.place(&format!("img/2_cat/{index}.png"))).unwrap();
            studio.write(&format!("img/2_cat/{index}.txt"), format!("a cat, pose {index}"));
        }
        studio
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The path, with its folder made.
    pub fn place(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.path(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.place(name), bytes).unwrap();
    }

    pub fn image(&self, name: &str, width: u32, height: u32) {
        gradient(width, height).save(self.place(name)).unwrap();
    }

    /// Without the file's text, which tells how the image was made.
    pub fn pixels(&self, name: &str) -> RgbImage {
        image::open(self.path(name)).unwrap().into_rgb8()
    }

    pub fn copy_folder(&self, from: &Path, name: &str) {
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            let to = format!("{name}/{}", entry.file_name().display());
            if entry.path().is_dir() {
                self.copy_folder(&entry.path(), &to)
            } else {
                self.write(&to, fs::read(entry.path()).unwrap())
            }
        }
    }

    /// The program with the words of `line`; inside a word, `+` stands for a space and `%2B` for a plus.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lorakiln"));
        command
            .args(line.split_whitespace().map(|word| word.replace('+', " ").replace("%2B", "+")))
            .current_dir(self.0.path());
        // Runs on a GPU share the cache of `tests/run`, since translating the shaders takes longer than most of them.
        let shared = std::env::var_os("LORAKILN_TEST_CACHE").filter(|_| line.contains("--backend wgpu"));
        let cache = shared.map_or_else(|| self.path("cache"), PathBuf::from);
        command.env("LORAKILN_CACHE_DIR", cache).env("HF_HOME", self.path("hub"));
        // No test may reach the real Hub; nothing listens on this port.
        command.env("HF_ENDPOINT", "http://127.0.0.1:1").env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command.env_remove("HF_HUB_OFFLINE");
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line))
    }

    /// Trains `run.toml` with `flags`, and returns the adapter.
    #[track_caller]
    pub fn train(&self, flags: &str) -> Tensors {
        let outcome = self.run(&format!("train run.toml --json {flags}")).json();
        Tensors::read(&self.path(outcome["adapter"].as_str().unwrap()))
    }

    #[track_caller]
    pub fn dry_run(&self, flags: &str) -> Value {
        self.run(&format!("train run.toml --dry_run --json {flags}")).json()
    }

    /// Adds `lines` to `run.toml`, in a last section, which beats the keys before it.
    pub fn configure(&self, lines: &str) {
        let config = fs::read_to_string(self.path("run.toml")).unwrap();
        self.write("run.toml", format!("{config}\n[more{}]\n{lines}", config.len()));
    }

    /// Takes the line that sets `option` out of `run.toml`.
    pub fn unset(&self, option: &str) {
        let config = fs::read_to_string(self.path("run.toml")).unwrap();
        let lines = config.lines().filter(|line| line.split_whitespace().next() != Some(option));
        self.write("run.toml", Vec::from_iter(lines).join("\n"));
    }

    /// Every file in `folder` and below it, by its path from there.
    pub fn contents(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let inside = |name: String| match fs::read(self.path(folder).join(&name)) {
            Ok(bytes) => vec![(name, bytes)],
            Err(_) => {
                let inner = self.contents(&format!("{folder}/{name}")).into_iter();
                inner.map(|(file, bytes)| (format!("{name}/{file}"), bytes)).collect()
            }
        };
        self.files(folder).into_iter().flat_map(inside).collect()
    }

    /// One key of each line of a metrics file.
    pub fn metric(&self, file: &str, key: &str) -> Vec<f64> {
        let text = fs::read_to_string(self.path(file)).unwrap();
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from)).unwrap_or(f64::NAN);
        text.lines().map(|line| number(serde_json::from_str::<Value>(line).unwrap().get(key).expect(key))).collect()
    }

    pub fn files(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.path(folder))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }
}

fn gradient(width: u32, height: u32) -> RgbImage {
    let colour = |x: u32, y: u32| Rgb([(x * 255 / width) as u8, (y * 255 / height) as u8, (x * y + width) as u8]);
    RgbImage::from_fn(width, height, colour)
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        // Tests write paths with slashes. In JSON, Windows' own separator is doubled.
        let text = |bytes: &[u8]| match String::from_utf8_lossy(bytes) {
            text if !cfg!(windows) => text.into_owned(),
            text if text.starts_with('{') => text.replace(r"\\", "/"),
            text => text.replace('\\', "/"),
        };
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0, &[])
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }

    /// It ended with `code`, and said each of `parts` on standard error.
    #[track_caller]
    pub fn exits(self, code: i32, parts: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.stdout, self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "{part:?} is not in:\n{}", self.stderr);
        }
        self
    }

    /// It exited with 2 before any weight was read, and said each of `parts`.
    #[track_caller]
    pub fn refuses(self, parts: &[&str]) {
        let stderr = self.exits(2, parts).stderr;
        assert!(!stderr.contains("Encoding images") && !stderr.contains("Loading the model"), "{stderr}");
    }
}

#[derive(Clone, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn values(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
            Dtype::F16 => {
                bytemuck::pod_collect_to_vec::<_, half::f16>(&self.bytes).into_iter().map(f32::from).collect()
            }
            _ => bytemuck::pod_collect_to_vec::<_, half::bf16>(&self.bytes).into_iter().map(f32::from).collect(),
        }
    }
}

/// A safetensors file, read without the program's own code.
pub struct Tensors {
    pub tensors: BTreeMap<String, Tensor>,
    pub metadata: HashMap<String, String>,
}

impl Tensors {
    pub fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let own = |view: TensorView| Tensor {
            dtype: view.dtype(),
            shape: view.shape().to_vec(),
            bytes: view.data().to_vec(),
        };
        let tensors =
            SafeTensors::deserialize(&bytes).unwrap().iter().map(|(name, view)| (name.to_owned(), own(view))).collect();
        Self { tensors, metadata: SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap_or_default() }
    }

    pub fn write(&self, path: &Path) {
        let views = self
            .tensors
            .iter()
            .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
        fs::write(path, safetensors::serialize(views, Some(self.metadata.clone())).unwrap()).unwrap();
    }

    /// Changes the file at `path`.
    pub fn edit(path: &Path, change: impl FnOnce(&mut Self)) {
        let mut file = Self::read(path);
        change(&mut file);
        file.write(path);
    }

    /// The values of the tensors whose names hold `part`.
    pub fn values(&self, part: &str) -> Vec<f32> {
        self.tensors.iter().filter(|(name, _)| name.contains(part)).flat_map(|(_, tensor)| tensor.values()).collect()
    }
}

/// What `look` finds at last, of something that another process does. The limit only keeps a fault from hanging the tests.
pub fn within_patience<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = std::time::Instant::now();
    while start.elapsed().as_secs() < 150 {
        if let Some(found) = look() {
            return Some(found);
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    None
}

pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let miss: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (miss / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

pub fn psnr(first: &Path, second: &Path) -> f64 {
    let [first, second] = [first, second].map(|path| image::open(path).unwrap().into_rgb8());
    assert_eq!(first.dimensions(), second.dimensions());
    let miss: f64 = first.iter().zip(second.iter()).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    10.0 * (255.0 * 255.0 * first.len() as f64 / miss).log10()
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub fn unpack(path: &Path) -> String {
    std::io::read_to_string(flate2::read::GzDecoder::new(fs::File::open(path).unwrap())).unwrap()
}

/// The name and shape of each tensor of a real SDXL.
pub fn sdxl_layout() -> Vec<(String, Vec<usize>)> {
    layout(&unpack(&repository("src/families/sdxl/layout.tsv.gz")))
}

/// Names and shapes, from the first two columns of `table`.
pub fn layout(table: &str) -> Vec<(String, Vec<usize>)> {
    let entry = |line: &str| {
        let cells: Vec<_> = line.split('\t').collect();
        (cells[0].to_owned(), cells[1].split('x').filter_map(|side| side.parse().ok()).collect())
    };
    table.lines().map(entry).collect()
}

/// An fp16 file of zeros, which takes no room on the disk.
pub fn write_hollow_model(path: &Path, layout: &[(String, Vec<usize>)], metadata: Value) {
    let mut header = serde_json::json!({"__metadata__": metadata});
    let mut end = 0;
    for (name, shape) in layout {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        header[name] = serde_json::json!({"dtype": "F16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = header.to_string();
    write_hollow(path, &[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(), end as u64);
}

/// `start`, and then so many `zeros`.
pub fn write_hollow(path: &Path, start: &[u8], zeros: u64) {
    fs::write(path, start).unwrap();
    // NTFS leaves holes only in a file that is marked for them.
    assert!(!cfg!(windows) || Command::new("fsutil").args(["sparse", "setflag"]).arg(path).status().unwrap().success());
    fs::File::options().write(true).open(path).unwrap().set_len(start.len() as u64 + zeros).unwrap();
}
