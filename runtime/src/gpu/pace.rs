//! Sizes submissions by the time that earlier ones took. `runtime/web/src/queue.js` follows the same rules.
//!
//! A long submission holds up the frames of whoever shares the GPU, and may wake its watchdog. A short one
//! wastes the host's time. GPUs differ a thousandfold in speed, so no fixed amount of work suits them all.

/// How long a submission should take.
const SUBMISSION_SECONDS: f64 = 0.025;
/// Each loss of the device divides that by this, in case a watchdog was the cause.
const SHRINKING: f64 = 4.0;
/// The cost that a slow phone gets through in a second. It is assumed until a time has been measured.
const FIRST_RATE: f64 = 2e10;

pub(super) struct Pace {
    submission_seconds: f64,
    /// The cost and the time of the work so far. Each measurement halves the weight of those before it.
    cost: f64,
    seconds: f64,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self::aiming_at(SUBMISSION_SECONDS)
    }

    fn aiming_at(seconds: f64) -> Self {
        Self { submission_seconds: seconds, cost: FIRST_RATE * seconds, seconds }
    }

    /// The pace on a device that replaces a lost one.
    pub(super) fn after_loss(&self) -> Self {
        Self::aiming_at(self.submission_seconds / SHRINKING)
    }

    /// The most cost that the next submission should have.
    pub(super) fn allowance(&self) -> f64 {
        self.submission_seconds * self.cost / self.seconds
    }

    pub(super) fn measure(&mut self, cost: f64, seconds: f64) {
        self.cost = self.cost / 2.0 + cost;
        self.seconds = self.seconds / 2.0 + seconds;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of each of some full submissions, on a device of this speed.
    fn times(pace: &mut Pace, rate: f64) -> Vec<f64> {
        let mut times = Vec::new();
        for _ in 0..20 {
            let cost = pace.allowance();
            pace.measure(cost, cost / rate);
            times.push(cost / rate);
        }
        times
    }

    #[test]
    fn submissions_settle_at_their_time_on_any_device_and_shrink_after_a_loss() {
        for rate in [2e10, 1e12, 1e14] {
            let mut pace = Pace::new();
            let before = times(&mut pace, rate);
            assert!(before.iter().all(|&seconds| seconds < 0.0251) && before[19] > 0.024, "{before:?}");
            let after = times(&mut pace.after_loss(), rate);
            assert!(after.iter().all(|&seconds| seconds < 0.0063), "{after:?}");
        }
    }

    #[test]
    fn one_slow_submission_shortens_the_next() {
        let mut pace = Pace::new();
        times(&mut pace, 1e12);
        assert!(times(&mut pace, 1e10)[1] < 0.06);
    }
}
