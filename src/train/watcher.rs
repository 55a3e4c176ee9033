//! What a run does between its steps: it validates, reports, saves and samples. None of it changes what trains.

use std::time::{Duration, Instant};

use super::{Outcome, Run, Saver, Trainer, outcome, previews, validation};
use crate::config::Cadence;
use crate::data::{Latents, StepBatches};
use crate::error::{Error, Result};
use crate::events::{Best, Command, Ending, Event, Metrics, Validation};
use crate::nn::Loader;
use crate::progress::{Aside, Commands, Progress};
use crate::report::{About, Prompt, Report};
use crate::sample::{Applied, PARAMETERS, parameters, save_png, to_rgb};

/// Validation images that the report names.
const MOST_NAMED: usize = 200;

pub struct Watcher<'a> {
    run: &'a Run,
    latents: &'a Latents,
    commands: &'a Commands,
    progress: &'a dyn Progress,
    saver: Saver<'a>,
    report: Report,
    outcome: Outcome,
    steps_done: usize,
    /// When a checkpoint, and samples, were last due by the clock.
    saved_at: Instant,
    sampled_at: Instant,
}

fn has_passed(interval: Option<Duration>, since: Instant) -> bool {
    interval.is_some_and(|interval| since.elapsed() >= interval)
}

impl<'a> Watcher<'a> {
    pub fn start(run: &'a Run, latents: &'a Latents, commands: &'a Commands, progress: &'a dyn Progress) -> Self {
        let saver = Saver::new(run, progress);
        let report = Report::start(about(run));
        if let Some(failure) = report.events_failure() {
            progress.warn(&format!("{failure} TensorBoard gets no curves."));
        }
        progress.note(&format!("Follow the run in {}", report.page().display()));
        let wandb_command = run.plan.watch.events.as_ref().and_then(outcome::wandb_command);
        let outcome = Outcome { steps: run.order.steps, wandb_command, ..Outcome::default() };
        let [saved_at, sampled_at] = [Instant::now(); 2];
        let steps_done = run.steps_done();
        let mut watcher =
            Self { run, latents, commands, progress, saver, report, outcome, steps_done, saved_at, sampled_at };
        if let Some(best) = watcher.saver.earlier_best() {
            watcher.name_best(&best);
        }
        watcher
    }

    /// Sends `event` to the report, and to whoever started the run. A report that fails is only a warning.
    fn send(&mut self, event: Event) {
        let heard = self.report.hear(event);
        self.progress.send(event);
        if let Err(failure) = heard {
            self.progress.warn(&failure.to_string());
        }
    }

    pub fn before_training(&mut self, trainer: &Trainer) -> Result<()> {
        let run = self.run;
        let done = self.run.steps_done();
        self.progress.begin("Training", Some(run.order.steps.saturating_sub(done)));
        if done >= run.order.steps {
            self.outcome.loss = self.report.last_loss().unwrap_or(f64::NAN);
            self.progress.note(&format!(
                "Nothing is left to train: the state is after step {done}. To train longer, raise max_train_steps or max_train_epochs."
            ));
        }
        let is_due =
            if done == 0 { run.plan.watch.samples_at_first } else { self.is_due(run.plan.watch.samples, done) };
        // The run that this one resumes may have ended between its state and these samples.
        if is_due {
            self.generate(done, trainer)?;
        }
        self.sampled_at = Instant::now();
        Ok(())
    }

    /// After `step`. The last always is.
    fn is_due(&self, cadence: Cadence, step: usize) -> bool {
        let order = &self.run.order;
        let ended_epoch = step.is_multiple_of(order.steps_per_epoch).then(|| step / order.steps_per_epoch);
        step == order.steps || cadence.is_due(step, ended_epoch)
    }

    pub fn after_step(&mut self, step: &StepBatches, mut metrics: Metrics, trainer: &mut Trainer) -> Result<()> {
        let run = self.run;
        let is_last = step.number == self.run.order.steps;
        let [validates, takes_samples] =
            [run.plan.watch.validations, run.plan.watch.samples].map(|cadence| self.is_due(cadence, step.number));
        self.steps_done = step.number;
        if validates && run.dataset.validation_set().next().is_some() {
            metrics.validation = self.validate(step.number, trainer)?;
        }
        let Outcome { loss, skipped_steps, .. } = &mut self.outcome;
        *loss += (metrics.loss - *loss) / (step.number - run.steps_done()).min(20) as f64;
        *skipped_steps += usize::from(metrics.skipped);
        self.send(Event::Step { metrics: &metrics, mean_loss: self.outcome.loss });

        self.commands.receive(self.progress);
        self.saver.after_step(step, trainer)?;
        let is_time = !is_last && has_passed(run.plan.output.save_interval, self.saved_at);
        if self.commands.take(Command::Save) || is_time {
            self.saver.save_now(step.number, trainer)?;
            self.saved_at = Instant::now();
        }
        if is_last {
            self.finish(trainer)?;
        }
        let is_asked = self.commands.take(Command::Sample);
        if is_asked && run.previews.is_empty() {
            self.progress
                .warn("There is nothing to sample, since neither sample_prompts nor validation_prompt is set.");
        }
        if is_asked || takes_samples || has_passed(run.plan.watch.sample_interval, self.sampled_at) {
            self.generate(step.number, trainer)?;
            self.sampled_at = Instant::now();
        }
        Ok(())
    }

    /// `result` is that of the loop. One that ended early without a failure was stopped by the user.
    pub fn end(mut self, result: Result<()>, trainer: &mut Trainer) -> Result<Outcome> {
        let result = match result {
            Ok(()) if self.steps_done < self.run.order.steps => {
                self.saver.interrupt(self.steps_done, trainer).and_then(Err)
            }
            Ok(()) if self.steps_done == self.run.steps_done() => self.finish(trainer),
            // This replica is sound, and has taken no part of the step that failed.
            Err(error) if trainer.process_group.replicas.has_lost_one() => {
                self.saver.save_state("", trainer, self.steps_done).and(Err(error))
            }
            Err(error) if trainer.is_sound && self.steps_done > self.run.steps_done() => {
                // If this fails too, the message names the last state that was saved.
                let _ = self.saver.save_state("", trainer, self.steps_done);
                Err(error)
            }
            other => other,
        };
        let result = result.map_err(|error| self.saver.with_last_good_files(error));
        self.send(Event::Ended(&match &result {
            Ok(()) => Ending::Finished,
            Err(Error::Interrupted(_)) => Ending::Interrupted,
            Err(error) => Ending::Failed(error.to_string()),
        }));
        let report = Some(self.report.page()).filter(|page| page.is_file()).map(|page| page.display().to_string());
        result.map(|()| Outcome { report, ..self.outcome })
    }

    fn finish(&mut self, trainer: &mut Trainer) -> Result<()> {
        self.outcome.adapter = self.saver.finish(trainer)?.display().to_string();
        self.outcome.embeddings = self.saver.tokens_file("").map(|file| file.display().to_string());
        Ok(())
    }

    fn name_best(&mut self, best: &Best) {
        self.outcome.best = Some(best.into());
        self.send(Event::Best(best));
    }

    fn validate(&mut self, step: usize, trainer: &Trainer) -> Result<Option<Validation>> {
        let run = self.run;
        let aside = Aside::new(self.progress);
        let validate = || validation::validate(run, trainer, self.latents, &aside);
        let validation = trainer.as_saved(run.plan.output.precision.into(), validate)??;
        trainer.model_weights.check_unchanged()?;
        let loss = validation.loss;
        if !loss.is_finite() {
            self.send(Event::Warning(&format!("The validation loss at step {step} is not finite, and is left out.")));
            return Ok(None);
        }
        if self.outcome.best.as_ref().is_none_or(|best| loss < best.validation_loss) {
            let best = self.saver.save_best(trainer, step, loss)?;
            self.name_best(&best);
        }
        Ok(Some(validation))
    }

    /// A sample that fails is only a warning.
    fn generate(&mut self, step: usize, trainer: &Trainer) -> Result<()> {
        let run = self.run;
        let progress = self.progress;
        let aside = Aside::new(self.progress);
        let missing = Vec::from_iter(
            run.previews.iter().enumerate().filter(|&(prompt, _)| !self.report.has_sample(step, prompt)),
        );
        if missing.is_empty() {
            return Ok(());
        }
        let loader = Loader::new(&run.device, run.policy).in_tiles(run.memory.preview_tiles);
        aside.begin("sampling", Some(missing.iter().map(|(_, request)| request.steps).sum()));
        trainer.as_saved(run.plan.output.precision.into(), || {
            for (prompt, request) in missing {
                self.commands.receive(progress);
                if self.commands.has(Command::Stop) {
                    break;
                }
                let path = self.report.sample_path(step, prompt);
                let generated = previews::generate(trainer, &*run.checkpoint.family, &loader, request, &aside);
                run.device.recover();
                let generated = trainer.model_weights.check_unchanged().and(generated);
                let adapter = Applied {
                    name: run.plan.output.name.clone(),
                    strength: request.strength,
                    is_control: run.plan.step.network.control.is_some(),
                    ..Applied::default()
                };
                let text = match run.tuned {
                    Some(_) => parameters(request, &run.plan.output.adapter(""), &[]),
                    None => parameters(request, &run.plan.model.path, &[adapter]),
                };
                if let Err(error) = generated.and_then(|image| save_png(&image, &path, &[(PARAMETERS, &text)])) {
                    self.send(Event::Warning(&format!(
                        "Sample {prompt} of step {step} failed, and training goes on: {error}"
                    )));
                    continue;
                }
                self.outcome.samples.push(path.display().to_string());
                self.send(Event::Sample { step, prompt, path: &path });
            }
        })
    }
}

fn about(run: &Run) -> About {
    let summary = run.summary();
    let plan = &run.plan;
    let prompts = run.previews.iter();
    let mut overview = summary.overview();
    let validated =
        run.dataset.validation_files().into_iter().map(|file| file.file_name().unwrap_or_default().to_string_lossy());
    let validated = Vec::from_iter(validated.take(MOST_NAMED));
    if !validated.is_empty() {
        let more = if summary.validation_images > MOST_NAMED { " and more" } else { "" };
        overview.push(("Validation", validated.join(", ") + more));
    }
    let bare_paths = plan.paths().into_iter().filter(|path| path.iter().count() == 1 && path.file_name().is_some());
    About {
        folder: plan.output.folder.clone(),
        name: plan.output.name.clone(),
        steps: summary.steps,
        steps_done: summary.steps_done,
        overview,
        buckets: summary.buckets.iter().map(|bucket| (bucket.width, bucket.height, bucket.images)).collect(),
        prompts: prompts
            .map(|request| Prompt {
                text: request.label(),
                seed: request.seed,
                control: request.controls.first().and_then(|control| to_rgb(control).ok()),
            })
            .collect(),
        config: plan.shareable(summary.steps).to_string(),
        bare_paths: bare_paths.map(|path| path.display().to_string()).collect(),
        warnings: summary.warnings.to_vec(),
        events: plan.watch.events.as_ref().map(|events| events.folder.clone()),
    }
}
