//! Which experts each rank holds.

use std::ops::Range;

/// Slots are the model's experts in order, and then any redundant copies. Each rank holds a run of
/// them, and the first ranks hold one more if they do not divide, as in vLLM.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    experts: usize,
    /// The expert of each slot.
    slots: Vec<usize>,
    ranks: usize,
}

impl Placement {
    /// An exchange needs runs that are `even`, which further copies of the first experts fill.
    pub fn new(experts: usize, redundant: &[usize], ranks: usize, even: bool) -> Self {
        let mut slots = Vec::from_iter((0..experts).chain(redundant.iter().copied()));
        let missing = if even { slots.len().next_multiple_of(ranks) - slots.len() } else { 0 };
        slots.extend((redundant.len()..).take(missing).map(|copy| copy % experts));
        Self { experts, slots, ranks }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn run_of(&self, rank: usize) -> Range<usize> {
        let start =
            |rank: usize| rank * (self.len() / self.ranks) + rank.min(self.len() % self.ranks);
        start(rank)..start(rank + 1)
    }

    pub fn experts_of(&self, rank: usize) -> &[usize] {
        &self.slots[self.run_of(rank)]
    }

    /// The lengths of the runs: the first rank's and the last one's.
    pub fn counts(&self) -> [usize; 2] {
        [0, self.ranks - 1].map(|rank| self.run_of(rank).len())
    }

    /// The slot that serves each expert, if some have copies. A `sender` of its own tokens takes the
    /// copy that it holds, and senders take turns among the others. Ranks that add up their results
    /// for the same tokens have no sender, and must all choose alike.
    pub fn map(&self, sender: Option<usize>) -> Option<Vec<usize>> {
        let serving = |expert: usize| {
            let copies = Vec::from_iter((0..self.len()).filter(|&slot| self.slots[slot] == expert));
            let held =
                sender.and_then(|rank| copies.iter().find(|it| self.run_of(rank).contains(it)));
            *held.unwrap_or(&copies[sender.unwrap_or(expert) % copies.len()])
        };
        (self.len() > self.experts).then(|| (0..self.experts).map(serving).collect())
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn runs_cover_the_slots_and_each_expert_is_served_by_a_copy_of_itself(
        experts in 1..70usize,
        redundant in proptest::collection::vec(0..1000usize, 0..9),
        (ranks, even) in (1..20usize, proptest::bool::ANY),
    ) {
        let redundant = Vec::from_iter(redundant.iter().map(|it| it % experts));
        let placement = Placement::new(experts, &redundant, ranks, even);
        let slots = Vec::from_iter((0..ranks).flat_map(|rank| placement.run_of(rank)));
        assert_eq!(slots, Vec::from_iter(0..placement.len()));
        let [most, least] = placement.counts();
        assert!(most - least <= usize::from(!even));
        for map in (0..ranks).map(Some).chain([None]).filter_map(|sender| placement.map(sender)) {
            assert!(map.iter().enumerate().all(|(expert, &slot)| placement.slots[slot] == expert));
        }
    }
}
