//! The thread that connections, renewals and retried writes live on.
//!
//! Tasks on an actix worker die with that worker and stall behind its handlers.

use std::{
    future::pending,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;

use tokio::{
    runtime::{Builder, Handle},
    task::JoinHandle,
};

static HANDLE: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .thread_name("idempotency-io")
        .build()
        .expect("the operating system grants an event queue");
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("idempotency".into())
        .spawn(move || runtime.block_on(pending::<()>()))
        .expect("the operating system grants a thread");
    handle
});

fn handle() -> &'static Handle {
    // Unit tests bring their own runtime, whose clock they can pause.
    #[cfg(test)]
    if let Ok(current) = Handle::try_current() {
        return Box::leak(Box::new(current));
    }
    &HANDLE
}

/// Makes something that needs a runtime, tied to this one and not to the caller's.
pub(crate) fn enter<T>(make: impl FnOnce() -> T) -> T {
    let _entered = handle().enter();
    make()
}

pub(crate) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    handle().spawn(task)
}

/// Makes a value that is dropped when the application's main runtime shuts down: that of the actix
/// `System`, or else the caller's. With neither, nothing is made.
pub(crate) fn drop_at_exit<T: Send + 'static>(make: impl FnOnce() -> T) {
    let hold = |value: T| async move {
        let _value = value;
        pending::<()>().await;
    };
    if let Some(system) = actix_web::rt::System::try_current() {
        system.arbiter().spawn(hold(make()));
    } else if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(hold(make()));
    }
}

pub(crate) async fn sleep(duration: Duration) {
    enter(|| tokio::time::sleep(duration)).await;
}

/// `None` if `work` takes longer than `limit`. Work that is ready at once costs no timer.
pub(crate) async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = work => Some(output),
        () = sleep(limit) => None,
    }
}

/// Runs where it is polled, and is handed to `adopt` if it is dropped unfinished.
pub(crate) struct Unstoppable<F: Future + Unpin, A: Fn(F) + Unpin = fn(F)> {
    rest: Option<F>,
    adopt: A,
}

/// Makes `work` finish on this runtime if its caller leaves.
pub(crate) fn unstoppable<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Unstoppable<BoxFuture<'static, T>> {
    Unstoppable::new(Box::pin(work), |rest| drop(spawn(rest)))
}

impl<F: Future + Unpin, A: Fn(F) + Unpin> Unstoppable<F, A> {
    pub(crate) fn new(work: F, adopt: A) -> Self {
        Self { rest: Some(work), adopt }
    }
}

impl<F: Future + Unpin, A: Fn(F) + Unpin> Future for Unstoppable<F, A> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out meanwhile, so that work which panics is not polled again.
        let Some(mut work) = self.rest.take() else {
            return Poll::Pending;
        };
        let output = Pin::new(&mut work).poll(cx);
        if output.is_pending() {
            self.rest = Some(work);
        }
        output
    }
}

impl<F: Future + Unpin, A: Fn(F) + Unpin> Drop for Unstoppable<F, A> {
    fn drop(&mut self) {
        if let Some(rest) = self.rest.take() {
            (self.adopt)(rest);
        }
    }
}

/// Resolves at SIGTERM or SIGINT. It listens from the call on, not from the first poll.
#[cfg(unix)]
#[allow(unreachable_pub, reason = "the binary uses it")]
pub fn termination() -> impl Future<Output = ()> + Send + 'static {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| enter(|| signal(kind)).expect("these two signals can be caught");
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate()), listen(SignalKind::interrupt()));
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Resolves at Ctrl-C.
#[cfg(not(unix))]
#[allow(unreachable_pub, reason = "the binary uses it")]
pub fn termination() -> impl Future<Output = ()> + Send + 'static {
    let interrupt = spawn(tokio::signal::ctrl_c());
    async { drop(interrupt.await) }
}
