//! How many batches may be under way at once, and how large each may be.
//!
//! A lane is the place of one batch that is under way.

use std::time::{Duration, Instant};

use crate::store::Dialect;

const MAX_LANES: usize = 8;
const MIN_BATCH_ROWS: usize = 4;
const MAX_BATCH_ROWS: usize = 256;
/// Near the database one lane is fastest, as it makes the largest batches. Each further
/// stretch of round trip leaves time to keep one more lane busy.
const ROUND_TRIP_PER_LANE: Duration = Duration::from_micros(250);

/// A spare lane opens once the others have been silent this long, doubling with each spare.
const STALL: Duration = Duration::from_millis(25);

pub(super) struct Lanes {
    min_lanes: usize,
    max_lanes: usize,
    last_sent: Instant,
    /// The largest batch of late. A mean would stay low for good once more lanes had split the work.
    peak_rows: f32,
    round_trip: Duration,
    /// The most rows that the database has lately taken in good time.
    pace: usize,
}

impl Lanes {
    pub(super) fn new(dialect: Dialect, round_trip: Duration) -> Self {
        let (min_lanes, max_lanes) = match dialect {
            Dialect::Postgres => (1, MAX_LANES),
            // Claims and changes go in separate batches there, which should not take turns.
            Dialect::Mysql => (2, MAX_LANES),
            Dialect::Sqlite => (1, 1),
        };
        Self {
            min_lanes,
            max_lanes,
            last_sent: Instant::now(),
            peak_rows: 0.0,
            round_trip,
            pace: MAX_BATCH_ROWS,
        }
    }

    /// When another batch may join the `busy` ones, if ever.
    pub(super) fn next_opens_at(&self, busy: usize) -> Option<Instant> {
        // Small batches spend their time waiting for the disk, which further lanes overlap.
        let near = match self.peak_rows {
            ..4.0 => 4,
            ..24.0 => 2,
            _ => self.min_lanes,
        };
        let usual = near + self.round_trip.div_duration_f32(ROUND_TRIP_PER_LANE) as usize;
        let wait = |spares: usize| STALL * (1 << spares);
        (busy < self.max_lanes)
            .then(|| self.last_sent + busy.checked_sub(usual).map_or(Duration::ZERO, wait))
    }

    pub(super) fn max_rows(&self) -> usize {
        self.pace
    }

    pub(super) fn note_start(&mut self, rows: usize) {
        self.peak_rows = (self.peak_rows * 0.99).max(rows as f32);
        self.last_sent = Instant::now();
    }

    pub(super) fn note_end(&mut self, sent: &Sent) {
        self.pace = sent.next_pace(self.pace);
        if sent.written {
            self.round_trip = self.round_trip.min(sent.took);
        }
    }
}

pub(super) struct Sent {
    pub(super) written: bool,
    pub(super) took: Duration,
    pub(super) limit: Duration,
}

impl Sent {
    /// The most rows for later batches. On a throttled database full ones would all time out,
    /// and it would spend its time on claims that nobody waits for.
    fn next_pace(&self, rows: usize) -> usize {
        match self.took.div_duration_f32(self.limit) {
            0.4.. => (rows / 2).max(MIN_BATCH_ROWS),
            ..0.1 => (rows * 2).min(MAX_BATCH_ROWS),
            _ => rows,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_shrink_near_their_timeout_and_grow_back() {
        let after_ten = |rows, millis| {
            let (took, limit) = (Duration::from_millis(millis), Duration::from_secs(5));
            (0..10).fold(rows, |rows, _| Sent { written: true, took, limit }.next_pace(rows))
        };
        assert_eq!(after_ten(MAX_BATCH_ROWS, 5_000), MIN_BATCH_ROWS);
        assert_eq!(after_ten(MAX_BATCH_ROWS, 1_000), MAX_BATCH_ROWS);
        assert_eq!(after_ten(MIN_BATCH_ROWS, 1), MAX_BATCH_ROWS);
    }
}
