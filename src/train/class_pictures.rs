//! Draws the class pictures that prior preservation lacks, with the base model.

use super::{Run, team};
use crate::config::PriorPlan;
use crate::data::{Dataset, Order};
use crate::device::Fit;
use crate::error::Result;
use crate::progress::Progress;
use crate::sample::{Artist, Request, save_png};

/// Pictures that are drawn before any is saved. The model is loaded anew for each such lot.
const AT_ONCE: usize = 16;

impl Run {
    fn artist(&self) -> Artist<'_> {
        Artist {
            family: &*self.checkpoint.family,
            adapters: &[],
            controls: &[],
            tokens: None,
            policy: self.policy,
            quantize: self.plan.step.quantize,
        }
    }

    fn lacking_prior(&self) -> Option<&PriorPlan> {
        self.plan.data.prior.as_ref().filter(|_| self.dataset.missing_class_pictures > 0)
    }

    /// How they fit in memory, if any are missing; or why they cannot be drawn.
    pub(super) fn check_class_pictures(&self) -> Result<Option<Fit>> {
        let Some(prior) = self.lacking_prior() else { return Ok(None) };
        let request = Request::new(&prior.prompt, 0, self.checkpoint.family.facts());
        request.check(self.checkpoint.family.facts(), "resolution")?;
        self.artist().fit(&request, &self.device, self.plan.memory.limit).map(Some)
    }

    /// The leader draws them, and then all read the dataset anew.
    pub(super) fn draw_class_pictures(&mut self, progress: &dyn Progress) -> Result<()> {
        let (Some(prior), Some(fit)) = (self.lacking_prior(), self.check_class_pictures()?) else { return Ok(()) };
        self.team.replicas.leader_first(|| {
            if self.team.replicas.leads() { self.draw_missing(prior, fit, progress) } else { Ok(()) }
        })?;
        self.dataset = self.team.replicas.leader_first(|| Dataset::check(&self.plan.data, progress))?;
        self.dataset.reword(|caption| self.token_names.spell_out(caption));
        self.order = Order::new(&self.dataset, &self.plan.data, self.plan.length, self.plan.step.seed);
        team::agree(&self.identity(), &self.team.replicas)
    }

    /// Each file is named by its seed, so a run that was stopped goes on with the others.
    fn draw_missing(&self, prior: &PriorPlan, fit: Fit, progress: &dyn Progress) -> Result<()> {
        let path = |seed: u64| prior.folder.join(format!("class-{seed:05}.png"));
        let seeds: Vec<_> =
            (0..).filter(|&seed| !path(seed).exists()).take(self.dataset.missing_class_pictures).collect();
        for (lot, some) in seeds.chunks(AT_ONCE).enumerate() {
            let (first, folder) = (lot * AT_ONCE + 1, prior.folder.display());
            progress.note(&format!(
                "Class pictures {first} to {} of {}, for {folder}",
                first + some.len() - 1,
                seeds.len()
            ));
            let requests: Vec<_> =
                some.iter().map(|&seed| Request::new(&prior.prompt, seed, self.checkpoint.family.facts())).collect();
            let pictures = self.artist().draw(&requests, &self.device, fit, progress)?;
            some.iter().zip(pictures).try_for_each(|(&seed, picture)| save_png(&picture, &path(seed)))?;
        }
        self.device.release_unused()
    }
}
