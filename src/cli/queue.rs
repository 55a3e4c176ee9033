//! `lorakiln queue`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::{ArgMatches, Args, Command, Subcommand};
use serde_json::json;

use super::{Console, flags, stops};
use crate::error::{Error, Remarks, Result};
use crate::progress::{Progress, as_argument};
use crate::queue::{Job, Kind, Queue, State, name_of, usual_workspace};

const PAUSE: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Workspace {
    /// The folder of the queue, its runs and its datasets [default: LORAKILN_WORKSPACE, or lorakiln-workspace in your home folder]
    #[arg(long, value_name = "DIR", global = true)]
    workspace: Option<PathBuf>,
}

impl Workspace {
    pub fn open(&self) -> Result<Queue> {
        Queue::open(&self.workspace.clone().unwrap_or_else(usual_workspace))
    }
}

/// Queue runs, and train them one after another. The web UI shows the same queue
#[derive(Args)]
struct Arguments {
    #[command(flatten)]
    workspace: Workspace,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Check a config, and queue a copy of it
    Add {
        /// A config of ours or of another trainer
        config: PathBuf,
    },
    /// Show each run, with its number and its state
    List,
    /// Take a run off the list. Its files stay
    Remove {
        /// The run's number
        id: i64,
    },
    /// Have a run save its state and stop, or leave the queue if it waits
    Stop {
        /// The run's number
        id: i64,
    },
    /// Queue a run again, to go on from its last state
    Resume {
        /// The run's number
        id: i64,
        /// Extend it to this many steps
        #[arg(long)]
        steps: Option<usize>,
    },
    /// Train until no run waits. Ctrl-C has the running ones save and stop
    Run,
}

pub fn command() -> Command {
    flags::command::<Arguments>("queue", &[]).about("Queue runs, and train them one after another")
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { workspace, action } = flags::arguments(matches)?;
    let queue = workspace.open()?;
    let report = |id: i64, text: &str| {
        let job = queue.job(id)?.map(|job| queue.describe(&job));
        console.result(&job.unwrap_or(json!({"id": id})), text);
        Ok(())
    };
    let how_to_start =
        format!("It starts under `lorakiln ui` or `lorakiln queue run --workspace {}`.", as_argument(&queue.workspace));
    match action {
        Action::Add { config } => {
            let (config, warnings) = Queue::read_config(&config)?;
            let candidate = queue.check(config, &warnings)?;
            console.remark(&serde_json::from_value::<Remarks>(candidate.plan.clone()).unwrap_or_default());
            let runs = queue.add_runs(vec![candidate])?;
            runs.iter().try_for_each(|run| report(run.id, &format!("Queued run {}. {how_to_start}", run.id)))
        }
        Action::List => list(&queue, &queue.jobs(Kind::Train)?, console),
        Action::Remove { id } => {
            let folder = queue.folder(&queue.remove(id)?);
            report(id, &format!("Run {id} is off the list. Its files stay, in {}.", folder.0.display()))
        }
        Action::Stop { id } => queue.stop(id, false).and_then(|()| report(id, &format!("Run {id} is stopping."))),
        Action::Resume { id, steps } => {
            queue.resume(id, steps).and_then(|()| report(id, &format!("Queued run {id} again. {how_to_start}")))
        }
        Action::Run => work_through(&queue, console),
    }
}

fn list(queue: &Queue, runs: &[Job], console: &Console) -> Result<()> {
    let line = |Job { id, name, state, status, .. }: &Job| {
        let steps = format!("{}/{}", status.step, status.steps);
        format!("{id:>4}  {:<10}{steps:>13}  {}\n", name_of(state), name.replace(char::is_control, " "))
    };
    let text = if runs.is_empty() { "There are no runs.".to_owned() } else { runs.iter().map(line).collect() };
    console.result(&json!({"runs": Vec::from_iter(runs.iter().map(|run| queue.describe(run)))}), &text);
    Ok(())
}

fn work_through(queue: &Queue, console: &Console) -> Result<()> {
    stops::catch_stops("Saving the runs that train.");
    // Each job that has run here, with the units of its phase that the console has shown.
    let mut shown = BTreeMap::<i64, (String, usize)>::new();
    let waited = Vec::from_iter(queue.active()?.into_iter().map(|job| job.id));
    loop {
        if !stops::should_stop() {
            queue.start_due()?;
        }
        let active = queue.active()?;
        let running = Vec::from_iter(active.iter().filter(|job| job.state == State::Running));
        if active.is_empty() || stops::should_stop() && running.is_empty() {
            break;
        }
        for (place, job) in running.into_iter().enumerate() {
            if stops::should_stop() && !job.status.start.is_stopping {
                // It may have ended since.
                let _ = queue.stop(job.id, false);
            }
            let shown = shown.entry(job.id).or_insert_with(|| {
                console.note(&format!("{} is running. Its log is {}", job.name, queue.folder(job).log().display()));
                Default::default()
            });
            // The console has one bar.
            if place == 0 {
                show_progress(job, shown, console);
            }
        }
        thread::sleep(PAUSE);
    }

    let mut runs = queue.jobs(Kind::Train)?;
    runs.retain(|run| shown.contains_key(&run.id) || waited.contains(&run.id));
    list(queue, &runs, console)?;
    if stops::should_stop() {
        return Err(Error::Interrupted("Stopped. To go on with a run, use `lorakiln queue resume N`.".into()));
    }
    let problems =
        runs.iter().flat_map(|run| run.status.start.problems.iter().map(|why| format!("Run {}: {why}", run.id)));
    match Vec::from_iter(problems).join("\n") {
        problems if problems.is_empty() => Ok(()),
        problems => Err(Error::Run(problems)),
    }
}

fn show_progress(job: &Job, (phase, done): &mut (String, usize), console: &Console) {
    let start = &job.status.start;
    if *phase != start.phase {
        console.begin(&start.phase, start.total);
        phase.clone_from(&start.phase);
        *done = 0;
    }
    let detail =
        job.status.loss.filter(|_| start.is_training).map(|loss| format!("loss {loss:.4}")).unwrap_or_default();
    (*done..start.done).for_each(|_| console.advance(&detail));
    *done = start.done;
}
