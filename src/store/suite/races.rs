//! Calls at the same moment, which only an atomic store survives.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::{Checked, HOUR, Subject, change, claim, expect, new_id, takeover};
use crate::store::{Begun, Change, Record, State, StoreError, StoreErrorKind};

const ROUNDS: usize = 20;
const RIVALS: usize = 16;

/// Runs `count` rivals, each on a task of its own.
async fn race<T: Send + 'static, Fut: Future<Output = Checked<T>> + Send + 'static>(
    store: &Subject,
    count: usize,
    rival: impl Fn(Subject, usize) -> Fut,
) -> Checked<Vec<T>> {
    let tasks = (0..count).map(|index| tokio::spawn(rival(store.clone(), index)));
    try_join_all(tasks)
        .await
        .map_err(|panic| StoreError::new(StoreErrorKind::Failed, panic))?
        .into_iter()
        .collect()
}

pub(super) async fn one_claim_wins(store: &Subject) -> Checked {
    for _ in 0..ROUNDS {
        let id = new_id();
        let results = race(store, RIVALS, |store, _| async move {
            let claim = claim(id, HOUR, HOUR);
            Ok(match store.begin(&claim).await? {
                Begun::Claimed => (true, claim.owner.token),
                Begun::Found(record) => (false, record.token),
            })
        });
        let (won, mut tokens): (Vec<_>, Vec<_>) = results.await?.into_iter().unzip();
        expect("winners among simultaneous claims", won.iter().filter(|won| **won).count(), 1)?;
        tokens.dedup();
        let stored = store.read(id).await?.map(|record| record.token);
        expect("the tokens that the rivals saw", tokens, Vec::from_iter(stored))?;
    }
    Ok(())
}

pub(super) async fn one_takeover_wins(store: &Subject) -> Checked {
    for _ in 0..ROUNDS {
        let lapsed = claim(new_id(), HOUR, Duration::ZERO);
        store.begin(&lapsed).await?;
        let won = race(store, RIVALS, |store, _| {
            let (id, seen) = (lapsed.owner.id, Record::claimed(&lapsed, 1));
            // With no lease, only the token keeps the next rival out.
            async move { store.take_over(&takeover(&claim(id, HOUR, Duration::ZERO), &seen)).await }
        });
        let winners = won.await?.into_iter().filter(|won| *won).count();
        expect("winners among simultaneous takeovers", winners, 1)?;
    }
    Ok(())
}

/// In either order, the longer journal of steps must be the one that stays.
pub(super) async fn two_changes_to_one_row_both_count(store: &Subject) -> Checked {
    for round in 0..ROUNDS {
        let claim = claim(new_id(), HOUR, HOUR);
        store.begin(&claim).await?;
        let raced = race(store, 2, |store, index| {
            let length = 1 + (index + round) % 2;
            let save = change(claim.owner, Some(State::Running));
            let save = Change { max_stored: length, response: vec![0; length].into(), ..save };
            async move { store.settle(&save).await }
        });
        raced.await?;
        let stored = store.read(claim.owner.id).await?.map(|record| record.response.len());
        expect("the length that two simultaneous changes left", stored, Some(2))?;
    }
    Ok(())
}

pub(super) async fn a_completion_or_a_takeover_wins(store: &Subject) -> Checked {
    for round in 0..ROUNDS {
        let lapsed = claim(new_id(), HOUR, Duration::ZERO);
        store.begin(&lapsed).await?;
        let won = race(store, 2, |store, index| {
            let (owner, seen) = (lapsed.owner, Record::claimed(&lapsed, 1));
            async move {
                match (index + round) % 2 {
                    0 => store.settle(&change(owner, Some(State::Recorded))).await,
                    _ => store.take_over(&takeover(&claim(owner.id, HOUR, HOUR), &seen)).await,
                }
            }
        });
        let winners = won.await?.into_iter().filter(|won| *won).count();
        expect("winners of a completion against a takeover", winners, 1)?;
    }
    Ok(())
}

pub(super) async fn sweeps_delete_each_expired_row_once(store: &Subject) -> Checked {
    (store.sweep)().await?;
    let zero = Duration::ZERO;
    let kinds = [(zero, zero), (zero, HOUR), (zero, zero), (HOUR, zero)].into_iter().cycle();
    let claims: Vec<_> = kinds.take(200).map(|(ttl, lease)| claim(new_id(), ttl, lease)).collect();
    try_join_all(claims.iter().map(|claim| store.begin(claim))).await?;
    let deleted: u64 = race(store, 2, |store, _| (store.sweep)()).await?.iter().sum();
    expect("rows that two sweeps deleted", deleted, 100)?;
    for claim in claims {
        let kept = store.read(claim.owner.id).await?.is_some();
        expect("whether a row outlived the sweeps", kept, claim.ttl + claim.lease > zero)?;
    }
    Ok(())
}
