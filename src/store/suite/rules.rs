//! What the model cannot show: sizes, and the passing of real time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;

use super::{Checked, HOUR, Subject, TIMEOUT, change, claim, expect, new_id};
use crate::store::{Change, Lease, NewClaim, State};

pub(super) async fn values_come_back_whole(store: &Subject) -> Checked {
    for size in [0, 1, 300, 70_000, 3 << 20] {
        let claim = claim(new_id(), HOUR * 24 * 36_500, HOUR);
        let response: Vec<u8> = (0..size).map(|index: u32| (index % 257) as u8).collect();
        let recorded = change(claim.owner, Some(State::Recorded));
        let recorded = Change { status: 999, response: response.into(), ..recorded };
        store.begin(&claim).await?;
        expect("completing a claim", store.settle(&recorded).await?, true)?;
        let record = store.read_up_to(claim.owner.id, usize::MAX).await?.unwrap_or_default();
        let found = (record.status, record.response == recorded.response, record.past_expiry);
        let what = format!("the status, sameness and expiry of a response of {size} bytes");
        expect(&what, found, (999, true, false))?;
    }
    Ok(())
}

pub(super) async fn every_reader_gets_as_much_as_it_asked_for(store: &Subject) -> Checked {
    const SIZE: usize = 3 << 20;
    let owner = claim(new_id(), HOUR, HOUR);
    let recorded = change(owner.owner, Some(State::Recorded));
    store.begin(&owner).await?;
    store.settle(&Change { status: 200, response: vec![7; SIZE].into(), ..recorded }).await?;
    let read = async |max_read| {
        let record = store.read_up_to(owner.owner.id, max_read).await?.unwrap_or_default();
        let left_out = max_read < SIZE && record.response.is_empty();
        let what = format!("the bytes read and unread, given a max_read of {max_read}");
        let wanted = if left_out { (0, SIZE) } else { (SIZE, 0) };
        expect(&what, (record.response.len(), record.unread), wanted)
    };
    try_join_all([0, 8_192, SIZE, SIZE - 1, usize::MAX].map(read)).await.map(drop)
}

pub(super) async fn an_open_outcome_outlives_its_expiry(store: &Subject) -> Checked {
    let count = async || store.call(|store| store.count_open()).await;
    let before = count().await?;
    let [lapsed, live] = [Duration::ZERO, HOUR].map(|lease| {
        let running = claim(new_id(), Duration::ZERO, lease);
        Arc::new(NewClaim { state: State::Forbidden, ..(*running).clone() })
    });
    store.begin(&lapsed).await?;
    store.begin(&live).await?;
    (store.sweep)().await?;
    let state = store.read(lapsed.owner.id).await?.map(|record| record.state);
    expect("an open row after its expiry and a sweep", state, Some(State::Forbidden))?;
    expect("the open rows with no live lease", count().await?, before.map(|rows| rows + 1))?;

    store.settle(&change(lapsed.owner, Some(State::Resolved))).await?;
    (store.sweep)().await?;
    expect("that row after an answer and a sweep", store.read(lapsed.owner.id).await?, None)
}

pub(super) async fn the_clock_ends_leases_and_records(store: &Subject) -> Checked {
    let (short, started) = (Duration::from_millis(200), Instant::now());
    let claim = claim(new_id(), short, short);
    store.begin(&claim).await?;
    loop {
        let record = store.read(claim.owner.id).await?.unwrap_or_default();
        let ended = [record.lease == Lease::Lapsed, record.past_expiry];
        if started.elapsed() < short * 9 / 10 {
            expect("whether the lease and the record end early", ended, [false; 2])?;
        } else if ended == [true; 2] || started.elapsed() > TIMEOUT {
            return expect("whether the lease and the record end", ended, [true; 2]);
        }
        crate::runtime::sleep(short / 10).await;
    }
}

pub(super) async fn many_leases_renew_at_once(store: &Subject) -> Checked {
    let claims: Vec<_> = (0..1_100).map(|_| claim(new_id(), HOUR, Duration::ZERO)).collect();
    for some in claims.chunks(100) {
        try_join_all(some.iter().map(|claim| store.begin(claim))).await?;
    }
    let mut owners: Vec<_> = claims.iter().map(|claim| claim.owner).collect();
    owners.sort();
    expect("whether all are renewed", store.renew(&owners, HOUR, false).await? == owners, true)?;
    for owner in owners.iter().step_by(99) {
        let lease = store.read(owner.id).await?.map(|record| record.lease);
        expect("a renewed lease", lease, Some(Lease::Live))?;
    }
    Ok(())
}

pub(super) async fn record_reports_remaining_lease(store: &Subject) -> Checked {
    let expect_remaining = async |id, expected: Duration, in_grace_period| {
        let record = store.read(id).await?.unwrap_or_default();
        let is_close = record.lease_remaining.abs_diff(expected) < TIMEOUT;
        let subject = format!(
            "lease_remaining ({:?}) being near {expected:?}, and in_grace_period",
            record.lease_remaining
        );
        expect(&subject, (is_close, record.in_grace_period), (true, in_grace_period))
    };
    let live = claim(new_id(), HOUR, HOUR);
    store.begin(&live).await?;
    expect_remaining(live.owner.id, HOUR, false).await?;
    store.renew(&[live.owner], HOUR * 2, false).await?;
    expect_remaining(live.owner.id, HOUR * 2, false).await?;

    let expired = claim(new_id(), HOUR, Duration::ZERO);
    store.begin(&expired).await?;
    store.renew(&[expired.owner], HOUR / 2, true).await?;
    expect_remaining(expired.owner.id, HOUR / 2, true).await
}
