//! Which worker of a Citus cluster has a row.
//!
//! This only decides which rows travel together. A wrong answer costs a commit in two phases.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use crate::store::RecordId;

/// Citus's number for a worker and its standbys.
pub(super) type Worker = i32;

/// Stands for them all, in work such as the sweep.
pub(super) const EVERY_WORKER: Worker = -1;

/// Where the shards of the records table are. It has none unless the table is distributed.
#[derive(Debug, Clone)]
pub(super) struct Shards {
    /// The lowest hash of each shard and its worker, by hash.
    ranges: Arc<[(i32, Worker)]>,
    workers: usize,
    pub(super) read_at: Instant,
}

impl Shards {
    pub(super) fn new(mut ranges: Vec<(i32, Worker)>) -> Self {
        let mut workers: Vec<_> = ranges.iter().map(|(_, worker)| *worker).collect();
        workers.sort_unstable();
        workers.dedup();
        ranges.sort_unstable();
        Self { ranges: ranges.into(), workers: workers.len().max(1), read_at: Instant::now() }
    }

    pub(super) fn is_distributed(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// A lone server counts as one.
    pub(super) fn workers(&self) -> usize {
        self.workers
    }

    /// How many of these connections `worker` may have. One is for [`EVERY_WORKER`], and one for
    /// work that needs none. With two, a renewal need not wait for a batch.
    pub(super) fn share_of(&self, worker: Worker, connections: usize) -> Option<usize> {
        let for_workers = connections.saturating_sub(2).max(1);
        self.is_distributed().then(|| match worker {
            EVERY_WORKER => 1,
            _ => (for_workers / self.workers).max(2).min(for_workers),
        })
    }

    pub(super) fn worker_of(&self, id: RecordId) -> Worker {
        if !self.is_distributed() {
            return 0;
        }
        let hash = hash(id);
        let up_to_its_own = self.ranges.partition_point(|(lowest, _)| *lowest <= hash);
        self.ranges[up_to_its_own.saturating_sub(1)].1
    }

    /// One list for each worker that has any of the rows.
    pub(super) fn split<T>(
        &self,
        rows: Vec<T>,
        id: impl Fn(&T) -> RecordId,
    ) -> BTreeMap<Worker, Vec<T>> {
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            lists.entry(self.worker_of(id(&row))).or_default().push(row);
        }
        lists
    }
}

/// PostgreSQL's hash of a `bytea` of 32 bytes on a little-endian server: Bob Jenkins's lookup3.
/// Hash indexes and partitions store it, so it does not change.
fn hash(id: RecordId) -> i32 {
    let mut state = [0x9e37_79b9_u32 + 32 + 3_923_095; 3];
    for block in id.0.chunks(12) {
        for (word, bytes) in state.iter_mut().zip(block.chunks(4)) {
            *word = word.wrapping_add(bytes.iter().rfold(0, |all, &one| all << 8 | u32::from(one)));
        }
        if block.len() == 12 {
            for (step, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
                let [a, b, c] = [step % 3, (step + 1) % 3, (step + 2) % 3];
                state[a] = state[a].wrapping_sub(state[c]) ^ state[c].rotate_left(bits);
                state[c] = state[c].wrapping_add(state[b]);
            }
        }
    }
    for (step, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [b, c] = [(step + 1) % 3, (step + 2) % 3];
        state[c] = (state[c] ^ state[b]).wrapping_sub(state[b].rotate_left(bits));
    }
    i32::from_le_bytes(state[2].to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_where_citus_puts_it() {
        // From Citus's `worker_hash`.
        let ids = [[0; 32], [0xff; 32], std::array::from_fn(|index| index as u8)].map(RecordId);
        assert_eq!(ids.map(hash), [1118302521, -1125918682, -713731329]);

        let at = hash(ids[0]);
        let shards = |second| Shards::new(vec![(second, 2), (i32::MIN, 1)]);
        assert_eq!([at, at + 1].map(|second| shards(second).worker_of(ids[0])), [2, 1]);
    }
}
