//! TensorBoard's event file: protocol buffers in checksummed records, with kohya's tags.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use image::{ImageFormat, ImageReader};
use prost::Message;

use crate::error::{Error, Result};
use crate::events::Metrics;

/// A file's name is these two around the time. Readers take a folder's files in the order of their names.
const NAME: (&str, &str) = ("events.out.tfevents.", ".lorakiln");
/// `loss/average` is the mean of this many steps.
const AVERAGED_STEPS: usize = 100;
const SESSION_START: i32 = 1;

// The fields that we use of TensorBoard's event.proto and summary.proto.

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "4")]
    image: Option<Image>,
}

#[derive(Message)]
struct Image {
    #[prost(uint32, tag = "1")]
    height: u32,
    #[prost(uint32, tag = "2")]
    width: u32,
    #[prost(uint32, tag = "3")]
    channels: u32,
    #[prost(bytes = "vec", tag = "4")]
    png: Vec<u8>,
}

pub struct Events {
    path: PathBuf,
    file: File,
    recent_losses: VecDeque<f64>,
}

impl Events {
    /// A resumed run's file starts with its `history` and its earlier `images` (step, prompt, PNG), and
    /// replaces our other files in the folder. So no reader shows a step twice, nor one that was lost.
    /// A new run moves those files aside.
    pub fn start(
        folder: &Path,
        steps_done: usize,
        history: &[Metrics],
        images: impl Iterator<Item = (usize, usize, Vec<u8>)>,
    ) -> Result<Self> {
        let started = now();
        let earlier = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let earlier = earlier.filter(|path| path.metadata().is_ok_and(|file| file.len() > 0));
        let earlier: Vec<_> = earlier.filter_map(|path| Some((stamp(&path)?, path))).collect();
        let path = folder.join(format!("{}{started:.6}{}", NAME.0, NAME.1));
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let file =
            file.map_err(|cause| Error::input(format!("{} Check logging_dir.", Error::unwritable(folder, cause))))?;
        let mut events = Self { path, file, recent_losses: VecDeque::new() };

        let first = history.first().map_or(steps_done + 1, |metrics| metrics.step);
        let is_whole = first == 1;
        let mut wall_time = started - history.iter().map(|metrics| metrics.seconds).sum::<f64>();
        events.write(Event { wall_time, file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        // A TensorBoard that is running forgets what it has read from this step on.
        let step = if is_whole { 0 } else { first as i64 };
        let session_log = Some(SessionLog { status: SESSION_START });
        events.write(Event { wall_time, step, session_log, ..Event::default() })?;
        // wandb needs steps and times in order across all tags.
        let mut images = images.peekable();
        for metrics in history.iter().map(Some).chain([None]) {
            let is_before = |(step, ..): &(usize, _, _)| metrics.is_none_or(|metrics| *step < metrics.step);
            while let Some((step, prompt, png)) = images.next_if(is_before) {
                wall_time += 1e-6;
                events.add_image(wall_time, step, prompt, png)?;
            }
            if let Some(metrics) = metrics {
                wall_time += metrics.seconds;
                events.add_step(wall_time, metrics)?;
            }
        }
        // Where this fails, or the history is not whole, the start of the session hides what is stale.
        for (stamp, path) in earlier.into_iter().filter(|_| is_whole) {
            if steps_done > 0 || move_aside(&path, &stamp).is_ok() {
                // Emptied, because TensorBoard's Python reader stalls on a file that is gone.
                let _ = File::create(path);
            }
        }
        Ok(events)
    }

    pub fn add_step(&mut self, wall_time: f64, metrics: &Metrics) -> Result<()> {
        self.recent_losses.push_front(metrics.loss);
        self.recent_losses.truncate(AVERAGED_STEPS);
        let each_step = [
            ("loss/current", metrics.loss),
            ("loss/average", self.recent_losses.iter().sum::<f64>() / self.recent_losses.len() as f64),
            ("lr/unet", metrics.lr),
            ("norm/grad_norm", metrics.grad_norm),
            ("norm/loss_scale", metrics.loss_scale.into()),
            ("time/step_seconds", metrics.seconds),
        ];
        let mut scalars = Vec::from(each_step.map(|(tag, value)| (tag.to_owned(), value)));
        if let Some(validation) = &metrics.validation {
            scalars.push(("loss/validation/step_average".into(), validation.loss));
            scalars
                .extend(validation.by_rank.iter().map(|(rank, &loss)| (format!("loss/validation/rank_{rank}"), loss)));
        }
        let finite = scalars.into_iter().filter(|(_, value)| value.is_finite());
        let values = finite.map(|(tag, value)| Value { tag, simple_value: Some(value as f32), image: None });
        self.summarise(wall_time, metrics.step, values.collect())
    }

    /// A file that is no PNG any more is passed over.
    pub fn add_image(&mut self, wall_time: f64, step: usize, prompt: usize, png: Vec<u8>) -> Result<()> {
        let Ok((width, height)) = ImageReader::with_format(Cursor::new(&png), ImageFormat::Png).into_dimensions()
        else {
            return Ok(());
        };
        let image = Some(Image { height, width, channels: 3, png });
        self.summarise(wall_time, step, vec![Value { tag: format!("sample_{prompt}"), simple_value: None, image }])
    }

    fn summarise(&mut self, wall_time: f64, step: usize, values: Vec<Value>) -> Result<()> {
        self.write(Event { wall_time, step: step as i64, summary: Some(Summary { values }), ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        let data = event.encode_to_vec();
        let length = (data.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &data, &checksum(&data)].concat();
        self.file.write_all(&record).map_err(|cause| Error::unwritable(&self.path, cause))
    }
}

/// The second in which one of our files was started.
fn stamp(path: &Path) -> Option<String> {
    let time = path.file_name()?.to_str()?.strip_prefix(NAME.0)?.strip_suffix(NAME.1)?;
    time.split('.').next().map(str::to_owned)
}

/// From `RUN` to `RUN-STAMP`, which TensorBoard shows as another run.
fn move_aside(path: &Path, stamp: &str) -> std::io::Result<()> {
    let mut folder = path.parent().unwrap_or(path).as_os_str().to_owned();
    folder.push(format!("-{stamp}"));
    fs::create_dir_all(&folder)?;
    fs::rename(path, Path::new(&folder).join(path.file_name().unwrap_or_default()))
}

/// Seconds since 1970.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
