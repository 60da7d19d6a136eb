//! Chooses the fastest of some candidates, in a way that noise and ranks cannot disagree over.

use crate::Result;

/// How much of the default's time another must save to replace it.
const MARGIN: f64 = 0.05;
/// The best of many timings is partly luck, so a few are timed again beside the default.
const FINALISTS: usize = 3;
const ROUNDS: usize = 5;

/// A kernel and the data to try it on. With several ranks, all run the same contest at once.
pub(crate) trait Contest {
    type Candidate;

    fn is_right(&mut self, candidate: &Self::Candidate) -> Result<bool>;
    fn microseconds(&mut self, candidate: &Self::Candidate) -> Result<f64>;

    /// The largest of all ranks' values. Every decision is made from these.
    fn worst(&mut self, own: f64) -> Result<f64> {
        Ok(own)
    }
}

/// The index of the winner and its time, unless all are wrong. The first candidate is the default.
pub(crate) fn choose<C: Contest>(
    contest: &mut C,
    candidates: &[C::Candidate],
) -> Result<Option<(usize, f64)>> {
    let time = |contest: &mut C, index: usize| {
        let own = contest.microseconds(&candidates[index])?;
        contest.worst(own)
    };
    let mut timed = Vec::new();
    for (index, candidate) in candidates.iter().enumerate() {
        let is_wrong = !contest.is_right(candidate)?;
        if contest.worst(f64::from(is_wrong))? == 0.0 {
            timed.push((index, time(contest, index)?));
        }
    }
    timed.sort_by(|a, b| (a.0 != 0).cmp(&(b.0 != 0)).then(a.1.total_cmp(&b.1)));
    let mut finalists: Vec<_> =
        timed.into_iter().take(1 + FINALISTS).map(|(index, _)| (index, Vec::new())).collect();
    for _ in 0..ROUNDS {
        for (index, times) in &mut finalists {
            times.push(time(contest, *index)?);
        }
    }
    let median = |(index, mut times): (usize, Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        (index, times[ROUNDS / 2])
    };
    let score =
        |&(index, time): &(usize, f64)| if index == 0 { time * (1.0 - MARGIN) } else { time };
    Ok(finalists.into_iter().map(median).min_by(|a, b| score(a).total_cmp(&score(b))))
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{Barrier, Mutex},
        thread,
    };

    use fastrand::Rng;

    use super::*;

    /// A candidate is its true time, and is wrong if that is under 1.
    struct Noisy<'a> {
        rng: Rng,
        noise: f64,
        ranks: Option<&'a (Barrier, Mutex<Vec<f64>>)>,
    }

    impl Contest for Noisy<'_> {
        type Candidate = f64;

        fn is_right(&mut self, time: &f64) -> Result<bool> {
            Ok(*time >= 1.0)
        }

        fn microseconds(&mut self, time: &f64) -> Result<f64> {
            assert!(*time >= 1.0, "a wrong candidate was timed");
            // Now and then a timing is far off, either way.
            let outlier = if self.rng.u8(..50) == 0 { 0.5 + self.rng.f64() } else { 1.0 };
            Ok(time * outlier * (1.0 + self.noise * (2.0 * self.rng.f64() - 1.0)))
        }

        fn worst(&mut self, own: f64) -> Result<f64> {
            let Some((barrier, values)) = self.ranks else { return Ok(own) };
            values.lock().unwrap().push(own);
            barrier.wait();
            let worst = values.lock().unwrap().iter().rev().take(4).copied().fold(0.0, f64::max);
            barrier.wait();
            Ok(worst)
        }
    }

    fn winner(seed: u64, candidates: &[f64]) -> Option<usize> {
        let mut contest = Noisy { rng: Rng::with_seed(seed), noise: 0.02, ranks: None };
        choose(&mut contest, candidates).unwrap().map(|(index, _)| index)
    }

    #[test]
    fn the_default_stays_unless_it_is_beaten_by_the_margin() {
        for seed in 0..200 {
            let mut candidates = [99.5; 60];
            candidates[0] = 100.0;
            assert_eq!(winner(seed, &candidates), Some(0));
        }
        let found = (0..200).filter(|&seed| winner(seed, &[100.0, 120.0, 88.0, 99.0]) == Some(2));
        assert_eq!(found.count(), 200);
    }

    #[test]
    fn a_wrong_candidate_never_wins() {
        assert_eq!(winner(0, &[100.0, 0.5]), Some(0));
        assert_eq!(winner(0, &[0.5, 100.0, 0.1]), Some(1));
        assert_eq!(winner(0, &[0.5]), None);
    }

    #[test]
    fn ranks_with_different_timings_choose_the_same() {
        let ranks = (Barrier::new(4), Mutex::default());
        for round in 0..20u64 {
            let rank = |rank: u64| {
                let rng = Rng::with_seed(4 * round + rank);
                choose(&mut Noisy { rng, noise: 0.5, ranks: Some(&ranks) }, &[10.0; 12]).unwrap()
            };
            let chosen = thread::scope(|scope| {
                [0, 1, 2, 3].map(|it| scope.spawn(move || rank(it))).map(|it| it.join().unwrap())
            });
            assert_eq!(chosen, [chosen[0]; 4]);
        }
    }
}
