//! A limit that callers share, and that no one of them can use up.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::identity::Caller;

/// Counts running operations, or bytes.
pub(crate) struct Budget {
    limit: usize,
    usage: Mutex<Usage>,
    freed: Notify,
}

#[derive(Default)]
struct Usage {
    total: usize,
    by_caller: HashMap<Caller, usize>,
}

/// What one request holds of a [`Budget`], until it is dropped.
pub(crate) struct Share {
    budget: Arc<Budget>,
    caller: Caller,
    amount: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, usage: Mutex::default(), freed: Notify::new() })
    }

    pub(crate) fn used(&self) -> usize {
        self.usage.lock().total
    }

    pub(crate) fn empty_share(self: &Arc<Self>, caller: Caller) -> Share {
        Share { budget: Arc::clone(self), caller, amount: 0 }
    }

    /// `None` if there is no room for this caller.
    pub(crate) fn try_take(self: &Arc<Self>, caller: Caller, amount: usize) -> Option<Share> {
        let mut share = self.empty_share(caller);
        share.grow(amount).then_some(share)
    }

    /// Waits for room.
    pub(crate) async fn take(self: &Arc<Self>, caller: Caller, amount: usize) -> Share {
        loop {
            let freed = self.freed.notified();
            match self.try_take(caller, amount) {
                Some(share) => return share,
                None => freed.await,
            }
        }
    }
}

impl Share {
    pub(crate) fn amount(&self) -> usize {
        self.amount
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Takes `more`, if there is room, and says whether there was.
    pub(crate) fn grow(&mut self, more: usize) -> bool {
        let mut usage = self.budget.usage.lock();
        let fits = self.fits(&usage, more);
        if fits && more > 0 {
            usage.total += more;
            *usage.by_caller.entry(self.caller).or_default() += more;
            self.amount += more;
        }
        fits
    }

    pub(crate) fn could_grow(&self, more: usize) -> bool {
        self.fits(&self.budget.usage.lock(), more)
    }

    /// A caller may take more only while its other shares are less than what is free. A share
    /// that is alone always fits, or a large one could never be served.
    fn fits(&self, usage: &Usage, more: usize) -> bool {
        let others = usage.total - self.amount;
        let free = self.budget.limit.saturating_sub(others);
        let held = usage.by_caller.get(&self.caller).map_or(0, |held| held - self.amount);
        let is_fair = self.caller == Caller::Sole || held < free;
        others == 0 || is_fair && self.amount.saturating_add(more) <= free
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.amount == 0 {
            return;
        }
        let mut usage = self.budget.usage.lock();
        usage.total -= self.amount;
        let held = usage.by_caller.entry(self.caller).or_default();
        *held -= self.amount;
        if *held == 0 {
            usage.by_caller.remove(&self.caller);
        }
        drop(usage);
        self.budget.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_caller_leaves_half_of_what_it_found() {
        let budget = Budget::new(100);
        let take_all = |caller| std::iter::from_fn(|| budget.try_take(caller, 1)).collect();
        let callers = [Caller::Named([1; 32]), Caller::Anonymous, Caller::Sole];
        let shares: [Vec<_>; 3] = callers.map(take_all);
        assert_eq!(shares.each_ref().map(Vec::len), [50, 25, 25]);
        drop(shares);
        assert_eq!((budget.used(), budget.usage.lock().by_caller.len()), (0, 0));
    }

    #[test]
    fn one_share_may_grow_past_half() {
        let budget = Budget::new(100);
        let _other = budget.try_take(Caller::Named([1; 32]), 10);
        let mut share = budget.empty_share(Caller::Anonymous);
        assert_eq!((0..100).filter(|_| share.grow(1)).count(), 90);
    }
}
