//! A TCP stream that gives up on a client who stops reading, and closes without losing the last reply.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

/// Closing with unread data resets the connection, and the client would never see its 413. So the rest of
/// a request is read and dropped, for at most this long.
const LINGER: Duration = Duration::from_secs(2);

/// Counts the reasons why a connection is not idle.
#[derive(Clone, Default)]
pub struct Activity(watch::Sender<u32>);

/// One such reason, until it is dropped.
pub struct Work(Activity);

pub struct Socket {
    stream: TcpStream,
    activity: Activity,
    patience: Duration,
    /// Present while the client takes nothing.
    stall: Option<(Pin<Box<Sleep>>, Work)>,
    linger: Option<Pin<Box<Sleep>>>,
}

impl Activity {
    pub fn subscribe(&self) -> watch::Receiver<u32> {
        self.0.subscribe()
    }

    pub fn begin(&self) -> Work {
        self.0.send_modify(|count| *count += 1);
        Work(self.clone())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}

impl Socket {
    pub fn new(stream: TcpStream, activity: Activity, patience: Duration) -> Self {
        // Each token should leave at once. Without this it merely leaves later.
        stream.set_nodelay(true).ok();
        Self { stream, activity, patience, stall: None, linger: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, activity, patience, stall, .. } = self.get_mut();
        if let Poll::Ready(result) = Pin::new(stream).poll_write_vectored(context, parts) {
            *stall = None;
            return Poll::Ready(result);
        }
        let (timer, _) = stall.get_or_insert_with(|| (Box::pin(sleep(*patience)), activity.begin()));
        timer.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, linger, .. } = self.get_mut();
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let timer = linger.get_or_insert_with(|| Box::pin(sleep(LINGER)));
        let mut unread = [0; 16 << 10];
        while timer.as_mut().poll(context).is_pending() {
            let mut buffer = ReadBuf::new(&mut unread);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
            if buffer.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
