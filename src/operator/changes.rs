//! Changing records that their owners have left, many at a time.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use futures_util::future::join_all;

use super::error::{Failure, Results};
use crate::{
    engine::settings::get_grace_period,
    runtime,
    store::{
        Change, DieselStore, Lease, Owner, RecordId, Renewal, State, Store, StoreError,
        diesel::inspect::{Found, Search},
    },
};

const TIMEOUT: Duration = Duration::from_secs(30);
const HOUR: Duration = Duration::from_hours(1);
/// The records that share a round trip. Each is read whole.
const PAGE: usize = 64;

type Planned = (RecordId, Result<Change, Failure>);

/// A change that applies only while the record is as it was seen.
pub(super) fn change(seen: &Found, to: Option<State>) -> Change {
    let index = State::ALL.iter().position(|&state| state == seen.record.state).unwrap_or_default();
    let ttl = seen.expires_at.duration_since(seen.claimed_at).unwrap_or_default();
    Change {
        owner: Owner { id: seen.id, token: seen.record.token },
        from: &State::ALL[index..=index],
        max_stored: seen.record.response.len(),
        to,
        status: 0,
        response: Bytes::new(),
        // The caller may learn only now that a retry is worth it.
        keep: ttl.max(HOUR),
        timeout: TIMEOUT,
    }
}

/// Applies the change that `plan` makes of each row, if that row stays as it was first seen. An
/// id that is given twice counts once.
pub(super) async fn change_each(
    store: &DieselStore,
    ids: &[RecordId],
    plan: impl Fn(&Found) -> Result<Change, Failure>,
) -> Result<Results, Failure> {
    let mut given = HashSet::new();
    let ids: Vec<_> = ids.iter().copied().filter(|id| given.insert(*id)).collect();
    let (mut pages, mut grace) = (Vec::new(), Duration::ZERO);
    for ids in ids.chunks(PAGE) {
        let (rows, mut page) = (read(store, ids.to_vec()).await?, Vec::new());
        let mut lapsed = BTreeMap::<_, Vec<_>>::new();
        for id in ids {
            let change = match rows.get(id) {
                None => Err(Failure::NotFound),
                Some(row) if row.record.lease == Lease::Live => Err(Failure::Live),
                Some(row) => plan(row).inspect(|change| {
                    if row.record.lease == Lease::Lapsed {
                        lapsed.entry(get_grace_period(row.lease)).or_default().push(change.owner);
                    }
                }),
            };
            page.push((*id, change));
        }
        // A lapsed lease is no proof of death, so its owner gets the grace that a retry gives.
        for (lease, owners) in lapsed {
            store.renew(Renewal { owners, lease, last_call: true, timeout: TIMEOUT }).await?;
            grace = grace.max(lease + Duration::from_millis(10));
        }
        pages.push(page);
    }
    runtime::sleep(grace).await;
    let mut results = Vec::new();
    for page in pages {
        results.extend(apply(store, page).await);
    }
    Ok(results)
}

async fn apply(store: &DieselStore, page: Vec<Planned>) -> Results {
    let was_held = |change: &&Change| change.from.iter().any(|state| state.is_held());
    let held = page.iter().flat_map(|(_, change)| change).filter(was_held);
    let rows = read(store, held.map(|change| change.owner.id).collect()).await;
    let apply_one = async |change: Change| {
        let row = rows.as_ref().map_err(StoreError::clone)?.get(&change.owner.id);
        if row.is_some_and(|row| change.applies_to(&row.record) && row.record.lease != Lease::Over)
        {
            return Err(Failure::Live);
        }
        let pauses =
            ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(100);
        let settle = (|| store.settle(change.clone())).retry(pauses).when(StoreError::is_contended);
        settle.await?.ok_or(Failure::Changed)
    };
    let apply_one = &apply_one;
    join_all(
        page.into_iter()
            .map(|(id, change)| async move { (id, async { apply_one(change?).await }.await) }),
    )
    .await
}

async fn read(
    store: &DieselStore,
    ids: Vec<RecordId>,
) -> Result<HashMap<RecordId, Found>, StoreError> {
    Ok(store.find(Search::Ids(ids)).await?.into_iter().map(|row| (row.id, row)).collect())
}
