//! The way into a scheduler, from any thread.

use std::sync::{Arc, mpsc};

use sinter_text::Codec;

use crate::sampling::Returned;
use crate::sequence::Sequence;
use crate::{Bounds, Error, Request, Stream, mailbox};

/// Submits requests. Once it is dropped, the scheduler finishes the open ones and returns.
pub struct Client {
    sender: mpsc::Sender<Message>,
    codec: Arc<Codec>,
}

/// The scheduler's end. It can exist before the engine does.
pub struct Inbox {
    pub(crate) messages: mpsc::Receiver<Message>,
    pub(crate) sender: mpsc::Sender<Message>,
    pub(crate) codec: Arc<Codec>,
}

/// A request that is ready to be queued.
pub struct Checked {
    sequence: Box<Sequence>,
    stream: Stream,
}

/// All that a scheduler waits for.
pub(crate) enum Message {
    Submitted(Box<Sequence>),
    Returned(Returned),
    /// A reader has caught up, or wants no more.
    Reader,
    ClientLeft,
}

pub fn channel(codec: Arc<Codec>) -> (Client, Inbox) {
    let (sender, messages) = mpsc::channel();
    (Client { sender: sender.clone(), codec: codec.clone() }, Inbox { messages, sender, codec })
}

impl Client {
    /// Checks a request and queues it. `bounds` are those of the scheduler's backend.
    pub fn submit(&self, request: Request, bounds: Bounds) -> Result<Stream, Error> {
        self.check(request, bounds).map(|checked| self.queue(checked))
    }

    /// The first half of [`submit`](Self::submit), which takes a while with long penalty windows.
    pub fn check(&self, request: Request, bounds: Bounds) -> Result<Checked, Error> {
        bounds.check_with_images(&request.prompt, &request.images)?;
        let (to_reader, from_scheduler) = mailbox::new();
        let sender = self.sender.clone();
        let wake_scheduler = Box::new(move || drop(sender.send(Message::Reader)));
        let stream = Stream::new(&request, self.codec.clone(), from_scheduler, wake_scheduler);
        Ok(Checked {
            sequence: Box::new(Sequence::new(request, bounds, self.codec.clone(), to_reader)?),
            stream,
        })
    }

    pub fn queue(&self, Checked { sequence, stream }: Checked) -> Stream {
        // If the scheduler is gone, the stream says so.
        self.sender.send(Message::Submitted(sequence)).ok();
        stream
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.sender.send(Message::ClientLeft).ok();
    }
}
