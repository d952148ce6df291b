//! Random calls, each compared with a plain model of the rules.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{Checked, HOUR, Subject, Violation, change, claim, expect, new_id, takeover};
use crate::store::{Begun, Change, Lease, NewClaim, Owner, Record, RecordId, State, Takeover};

const ROWS: usize = 6;
const STEPS: usize = 150;

/// One id, the row that it should have, and every token that was ever offered for it.
struct Model {
    id: RecordId,
    row: Option<Record>,
    tokens: Vec<i64>,
    random: StdRng,
}

pub(super) async fn agrees(store: &Subject, seed: u64) -> Checked {
    let mut random = StdRng::seed_from_u64(seed);
    let mut models = [(); ROWS].map(|()| Model {
        id: new_id(),
        row: None,
        tokens: vec![0],
        random: StdRng::seed_from_u64(random.random()),
    });
    for step in 0..STEPS {
        let stepped = async {
            // The rows move together, so a store that batches gets mixed batches.
            try_join_all(models.iter_mut().map(|model| model.step(store))).await?;
            if random.random_ratio(1, 8) {
                (store.sweep)().await?;
                models.iter_mut().for_each(|model| drop(model.row.take_if(|row| row.is_expired())));
            }
            let rows = try_join_all(models.iter().map(|model| store.read(model.id))).await?;
            rows.into_iter().zip(&models).try_for_each(|(row, model)| {
                expect("a row", row.map(specified), model.row.clone().map(specified))
            })
        };
        stepped
            .await
            .map_err(|why| Violation::Wrong(format!("seed {seed}, step {step}: {why}")))?;
    }
    Ok(())
}

/// A record without what the rules leave to the store.
fn specified(record: Record) -> Record {
    let past_expiry = record.past_expiry && !record.state.is_open();
    // `rules` checks the remaining time, which depends on the clock.
    Record { past_expiry, lease_remaining: Duration::ZERO, ..record }
}

impl Model {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(..choices.len())]
    }

    fn duration(&mut self) -> Duration {
        self.pick(&[Duration::ZERO, Duration::ZERO, HOUR])
    }

    /// Mostly no bound, and else one that the row's response just meets or just misses.
    fn max_stored(&mut self) -> usize {
        let stored = self.row.as_ref().map_or(0, |row| row.response.len());
        self.pick(&[usize::MAX, usize::MAX, stored, stored.saturating_sub(1)])
    }

    /// Mostly the row's owner, and else a stale one.
    fn owner(&mut self) -> Owner {
        let stale = self.pick(&self.tokens.clone());
        let current = self.row.as_ref().map_or(stale, |row| row.token);
        Owner { id: self.id, token: self.pick(&[current, current, current, stale]) }
    }

    async fn step(&mut self, store: &Subject) -> Checked {
        match self.random.random_range(0..8) {
            _ if self.row.is_none() && self.random.random_ratio(2, 3) => {
                self.claim(store, false).await
            }
            0 => self.claim(store, false).await,
            1 | 2 => self.claim(store, true).await,
            3 => self.renew(store, false).await,
            4 | 5 => self.renew(store, true).await,
            _ => self.settle(store).await,
        }
    }

    async fn claim(&mut self, store: &Subject, takes_over: bool) -> Checked {
        let claim = claim(self.id, self.duration(), self.duration());
        let state = self.pick(&[State::Running, State::Running, State::Forbidden, State::Released]);
        let claim = Arc::new(NewClaim { state, ..(*claim).clone() });
        let mut written = Record::claimed(&claim, 1);
        let wins = if takes_over {
            let mut seen = self.row.clone().unwrap_or_default();
            seen.token = self.owner().token;
            seen.state = self.pick(&[seen.state, seen.state, seen.state, State::Running]);
            let mut takeover = takeover(&claim, &seen);
            if store.store.keeps_steps() {
                let response = vec![self.random.random(); self.pick(&[0, 40])].into();
                takeover = Takeover { max_stored: self.max_stored(), response, ..takeover };
            }
            (written.attempt, written.response) = (takeover.attempt, takeover.response.clone());
            let wins = self.row.as_ref().is_some_and(|row| {
                row.token == seen.token
                    && row.state == seen.state
                    && row.lease != Lease::Live
                    && row.response.len() <= takeover.max_stored
            });
            expect("a takeover", store.take_over(&takeover).await?, wins)?;
            wins
        } else {
            let found = match store.begin(&claim).await? {
                Begun::Claimed => None,
                Begun::Found(record) => Some(specified(record)),
            };
            expect("the row that a claim found", found, self.row.clone().map(specified))?;
            self.row.is_none()
        };
        self.tokens.push(claim.owner.token);
        if wins {
            self.row = Some(Record {
                lease: match state.is_held() {
                    false => Lease::Over,
                    true if claim.lease.is_zero() => Lease::Lapsed,
                    true => Lease::Live,
                },
                past_expiry: claim.ttl.is_zero(),
                ..written
            });
        }
        Ok(())
    }

    async fn renew(&mut self, store: &Subject, last_call: bool) -> Checked {
        let (owner, mut lease) = (self.owner(), self.duration());
        let row = self.row.as_mut().filter(|row| row.token == owner.token && row.state.is_held());
        // No owner shortens its own lease.
        if !last_call && row.as_ref().is_some_and(|row| row.lease == Lease::Live) {
            lease = HOUR;
        }
        let renewed = store.renew(&[owner], lease, last_call).await?;
        if !last_call {
            expect("a renewal", renewed, Vec::from_iter(row.is_some().then_some(owner)))?;
        }
        if let Some(row) = row.filter(|row| !last_call || row.lease == Lease::Lapsed) {
            row.lease = match lease.is_zero() {
                false => Lease::Live,
                true if last_call => Lease::Over,
                true => Lease::Lapsed,
            };
            row.in_grace_period = last_call && !lease.is_zero();
        }
        Ok(())
    }

    async fn settle(&mut self, store: &Subject) -> Checked {
        let (from, to, status) = self.pick(&[
            (State::UNANSWERED, Some(State::Forbidden), 0),
            (State::UNANSWERED, Some(State::Streaming), 200),
            (State::UNANSWERED, Some(State::Recorded), 201),
            (State::HELD, Some(State::Recorded), 422),
            (State::UNANSWERED, Some(State::Abandoned), 0),
            (State::UNANSWERED, Some(State::Unknown), 0),
            (&[State::Abandoned, State::Unknown], Some(State::Resolved), 204),
            (State::UNANSWERED, Some(State::Running), 0),
            (State::UNANSWERED, Some(State::Released), 0),
            (&[State::Recorded], Some(State::Recorded), 200),
            (State::UNANSWERED, None, 0),
            (State::ALL, None, 0),
        ]);
        let response = vec![self.random.random(); self.pick(&[0, 40, 300])].into();
        let (keep, max_stored) = (self.duration(), self.max_stored());
        let change =
            Change { from, max_stored, status, response, keep, ..change(self.owner(), to) };
        let applies = |row: &mut Record| {
            row.token == change.owner.token
                && from.contains(&row.state)
                && row.response.len() <= max_stored
        };
        let row = self.row.take_if(applies);
        expect("a change", store.settle(&change).await?, row.is_some())?;
        if let Some((row, state)) = row.zip(to) {
            self.row = Some(Record {
                state,
                status,
                response: change.response,
                lease: if state.is_held() { row.lease } else { Lease::Over },
                in_grace_period: row.in_grace_period && state.is_held(),
                past_expiry: row.past_expiry && keep.is_zero(),
                ..row
            });
        }
        Ok(())
    }
}
