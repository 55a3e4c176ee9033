//! Generates the images that prior preservation or a slider lacks, with the base model.

use super::Run;
use crate::config::GeneratedPlan;
use crate::data::{Dataset, Order};
use crate::device::Fit;
use crate::error::Result;
use crate::progress::Progress;
use crate::sample::{Job, Request, SamplingPipeline, save_png};
use crate::weights::write_atomically;

/// Images that are generated before any is saved. The model is loaded anew for each such lot.
const AT_ONCE: usize = 16;

impl Run {
    fn pipeline(&self) -> SamplingPipeline<'_> {
        SamplingPipeline { family: &*self.checkpoint.family, policy: self.policy, quantize: self.plan.step.quantize }
    }

    fn job(&self, requests: Vec<Request>) -> [Job<'_>; 1] {
        let adapters = self.checkpoint.base_weights.iter().map(|(file, strength)| (file, *strength)).collect();
        [Job { adapters, requests, ..Job::default() }]
    }

    fn lacking(&self) -> Option<&GeneratedPlan> {
        self.plan.data.generated.as_ref().filter(|_| self.dataset.missing_images > 0)
    }

    /// How they fit in memory, if any are missing; or why they cannot be generated.
    pub(super) fn check_missing_images(&self) -> Result<Option<Fit>> {
        let Some(lacking) = self.lacking() else { return Ok(None) };
        let request = Request::new(&lacking.prompts[0], 0, self.checkpoint.family.spec());
        request.check(self.checkpoint.family.spec(), "resolution")?;
        self.pipeline().fit(&self.job(vec![request]), &self.device, self.plan.memory.limit).map(Some)
    }

    /// Rank 0 generates them, and then all read the dataset anew.
    pub(super) fn generate_missing_images(&mut self, progress: &dyn Progress) -> Result<()> {
        let (Some(lacking), Some(fit)) = (self.lacking(), self.check_missing_images()?) else { return Ok(()) };
        self.process_group.replicas.rank_zero_first(|| {
            if self.process_group.replicas.is_rank_zero() { self.generate(lacking, fit, progress) } else { Ok(()) }
        })?;
        self.dataset =
            self.process_group.replicas.rank_zero_first(|| Dataset::check(&self.plan.data, &self.cache, progress))?;
        self.dataset.reword(|caption| self.token_names.spell_out(caption));
        self.order = Order::new(&self.dataset, &self.plan.data, self.plan.length, self.plan.step.seed);
        self.caches_captions &= self.dataset.all_captions().is_some();
        self.check_replicas()
    }

    /// Each file is named by its seed, so a run that was stopped goes on with the others.
    fn generate(&self, lacking: &GeneratedPlan, fit: Fit, progress: &dyn Progress) -> Result<()> {
        let prompt = |seed: u64| &lacking.prompts[seed as usize % lacking.prompts.len()];
        let what = if lacking.are_class_images { "Class images" } else { "The slider's images" };
        let seeds: Vec<_> =
            (0..).filter(|&seed| !lacking.path(seed).exists()).take(self.dataset.missing_images).collect();
        for (lot, some) in seeds.chunks(AT_ONCE).enumerate() {
            let first = lot * AT_ONCE + 1;
            let folder = lacking.folder.display();
            progress.note(&format!("{what} {first} to {} of {}, for {folder}", first + some.len() - 1, seeds.len()));
            let requests: Vec<_> =
                some.iter().map(|&seed| Request::new(prompt(seed), seed, self.checkpoint.family.spec())).collect();
            let images = self.pipeline().generate(&self.job(requests), &self.device, fit, progress)?;
            for (&seed, image) in some.iter().zip(images) {
                let path = lacking.path(seed);
                if !lacking.are_class_images {
                    write_atomically(&path.with_extension("txt"), prompt(seed).text.as_bytes())?;
                }
                save_png(&image, &path, &[])?;
            }
        }
        self.device.release_unused()
    }
}
