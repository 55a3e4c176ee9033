//! Places a GPU's tensors in a few large buffers, each in a slice of just its size.
//!
//! A tensor takes the first gap that holds it. The meta device places its tensors in the same way, so the memory plan knows
//! what the driver will be asked for, gaps included. Given that total, a real device makes buffers that add up to it,
//! and its tensors land where they did on the meta device.

use std::collections::BTreeMap;

/// A buffer is no larger, unless one tensor is. Each leaves a gap at its end, and some drivers refuse 2 GiB.
const PAGE_BYTES: u64 = (2 << 30) - (1 << 20);
/// Nor smaller, where no plan says what is needed.
const LEAST_PAGE_BYTES: u64 = 1 << 20;
/// No device needs more alignment.
pub const ALIGNMENT: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    page: usize,
    pub start: u64,
    bytes: u64,
}

struct Page<B> {
    buffer: B,
    bytes: u64,
    /// The start and the size of each.
    gaps: BTreeMap<u64, u64>,
}

/// `B` is a buffer of the driver's, or nothing on the meta device.
pub struct Arena<B> {
    /// By the order in which they were made.
    pages: BTreeMap<usize, Page<B>>,
    made: usize,
    page_bytes: u64,
    /// What the pages should add up to.
    pub planned_bytes: u64,
    /// The most that they had to add up to, if the last ended with its last tensor.
    pub extent_bytes: u64,
}

impl<B> Arena<B> {
    pub fn new(max_buffer_bytes: u64, planned_bytes: u64) -> Self {
        let page_bytes = PAGE_BYTES.min(max_buffer_bytes) / ALIGNMENT * ALIGNMENT;
        Self { pages: BTreeMap::new(), made: 0, page_bytes, planned_bytes, extent_bytes: 0 }
    }

    fn reserved_bytes(&self) -> u64 {
        self.pages.values().map(|page| page.bytes).sum()
    }

    /// `make` asks the driver for a buffer of so many bytes.
    pub fn allocate(&mut self, bytes: u64, make: impl FnOnce(u64) -> B) -> (Slot, &B) {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let first_gap = |(&number, page): (&usize, &Page<B>)| {
            page.gaps.iter().find(|&(_, &size)| size >= bytes).map(|(&start, _)| (number, start))
        };
        let (number, start) = self.pages.iter().find_map(first_gap).unwrap_or_else(|| (self.add_page(bytes, make), 0));
        let before: u64 = self.pages.range(..number).map(|(_, page)| page.bytes).sum();
        self.extent_bytes = self.extent_bytes.max(before + start + bytes);

        let page = self.pages.get_mut(&number).expect("it was just found");
        if let Some(size) = page.gaps.remove(&start).filter(|&size| size > bytes) {
            page.gaps.insert(start + bytes, size - bytes);
        }
        (Slot { page: number, start, bytes }, &page.buffer)
    }

    fn add_page(&mut self, least: u64, make: impl FnOnce(u64) -> B) -> usize {
        if self.reserved_bytes() + least > self.planned_bytes {
            self.release_unused();
        }
        let reserved = self.reserved_bytes();
        let wanted = match self.planned_bytes.saturating_sub(reserved) {
            left if left >= least => left,
            _ => LEAST_PAGE_BYTES.max(reserved / 256),
        };
        let bytes = least.max(wanted.min(self.page_bytes) / ALIGNMENT * ALIGNMENT);
        self.made += 1;
        self.pages.insert(self.made, Page { buffer: make(bytes), bytes, gaps: BTreeMap::from([(0, bytes)]) });
        self.made
    }

    pub fn free(&mut self, Slot { page, mut start, mut bytes }: Slot) {
        let Some(Page { gaps, .. }) = self.pages.get_mut(&page) else { return };
        bytes += gaps.remove(&(start + bytes)).unwrap_or(0);
        if let Some((&earlier, &size)) = gaps.range(..start).next_back().filter(|&(&own, &size)| own + size == start) {
            start = earlier;
            bytes += size;
        }
        gaps.insert(start, bytes);
    }

    /// Drops the buffers that hold nothing.
    pub fn release_unused(&mut self) {
        self.pages.retain(|_, page| page.gaps.get(&0) != Some(&page.bytes));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGE: u64 = 64 * ALIGNMENT;

    /// Each step allocates so many bytes, after freeing one of those that live if it has a number for one.
    fn run(arena: &mut Arena<()>, steps: &[(u64, Option<usize>)]) -> Vec<Slot> {
        let mut live: Vec<Slot> = Vec::new();
        let mut all = Vec::new();
        for &(bytes, freed) in steps {
            if let Some(number) = freed.filter(|_| !live.is_empty()) {
                arena.free(live.swap_remove(number % live.len()));
            }
            let (slot, ()) = arena.allocate(bytes, drop);
            let is_apart = |own: &Slot| {
                own.page != slot.page || own.start + own.bytes <= slot.start || slot.start + bytes <= own.start
            };
            assert!(live.iter().all(is_apart) && slot.start + bytes <= arena.pages[&slot.page].bytes);
            live.push(slot);
            all.push(slot);
        }
        live.into_iter().for_each(|slot| arena.free(slot));
        all
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_device_needs_no_more_than_the_meta_device_counted(steps in prop::collection::vec((0..PAGE * 5 / 4, any::<Option<usize>>()), 1..60)) {
            let mut meta = Arena::new(PAGE, u64::MAX);
            let simulated = run(&mut meta, &steps);
            let mut real = Arena::new(PAGE, meta.extent_bytes);
            for _ in 0..2 {
                prop_assert_eq!(&run(&mut real, &steps), &simulated);
                prop_assert_eq!(real.reserved_bytes(), meta.extent_bytes);
            }
            real.release_unused();
            prop_assert_eq!(real.reserved_bytes(), 0);
        }
    }
}
