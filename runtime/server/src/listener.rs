//! The port, and the threads that answer HTTP for any number of plans.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::SystemTime;

use sinter_generation::COMPILER_STACK_BYTES;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::keys::Keys;
use crate::memory::{Memory, PREPARING_THREADS};
use crate::metrics::Responses;
use crate::plans::{Plan, Plans};
use crate::service::Service;
use crate::shared::Shared;
use crate::worker::Inboxes;
use crate::{Config, Error, Model, Worker, http};

/// On a busy processor, a costly schema should take little from the streams that are running.
const PREPARING_NICENESS: i32 = 5;

/// Dropping it stops the server and waits for open requests, so drop any [`Worker`] that will not run first.
pub struct Listener {
    service: Arc<Service>,
    runtime: Handle,
    thread: Option<JoinHandle<()>>,
}

/// Stops a server from another thread.
#[derive(Clone)]
pub struct Shutdown(Arc<Service>);

impl Listener {
    /// Opens the port. Each model answers 503 until its worker runs.
    pub fn open(
        address: impl ToSocketAddrs + ToString,
        models: Vec<Model>,
        config: Config,
    ) -> Result<(Self, Vec<Worker>), Error> {
        for (index, model) in models.iter().enumerate() {
            let mut earlier = models[..index].iter().flat_map(Model::names);
            if let Some(name) = earlier.find(|&name| model.names().any(|own| own == name)) {
                return Err(Error::SameName(name.clone()));
            }
        }
        let (keys, config) = (Keys::new(&config.api_keys)?, Arc::new(config));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(PREPARING_THREADS)
            .thread_stack_size(COMPILER_STACK_BYTES)
            .thread_name("sinter-prepare")
            .on_thread_start(|| sinter_runtime::lower_thread_priority(PREPARING_NICENESS))
            .build()
            .map_err(Error::Threads)?;
        let cannot_listen = |cause| Error::Listen { address: address.to_string(), cause };
        let socket = runtime.block_on(async { http::listen(&address) }).map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;

        let memory = Memory::new(&models.iter().map(|model| model.limits).collect::<Vec<_>>(), &config);
        let (plans, inboxes): (Vec<_>, Vec<_>) =
            models.into_iter().map(|model| connect(model, &config, runtime.handle())).unzip();
        let service = Arc::new(Service {
            address,
            config,
            keys,
            plans: Plans::new(plans.clone()),
            memory,
            responses: Responses::default(),
            draining: watch::Sender::new(false),
            started_at: SystemTime::now(),
            has_served: AtomicBool::new(false),
        });
        let workers =
            plans.into_iter().zip(inboxes).map(|(plan, inbox)| Worker::new(service.clone(), plan, inbox));
        let workers = workers.collect();

        let (own, handle) = (service.clone(), runtime.handle().clone());
        let thread = std::thread::Builder::new().name("sinter-http".into()).spawn(move || {
            runtime.block_on(http::serve(socket, http::router(own.clone()), own.clone()));
            own.plans.close();
        });
        Ok((Self { service, runtime: handle, thread: Some(thread.map_err(Error::Threads)?) }, workers))
    }

    /// A worker that, once it is ready, takes all new requests for the model of this name.
    pub fn successor(&self, model: Model) -> Worker {
        let (plan, inbox) = connect(model, &self.service.config, &self.runtime);
        Worker::new(self.service.clone(), plan, inbox)
    }

    pub fn address(&self) -> SocketAddr {
        self.service.address
    }

    pub fn shutdown(&self) -> Shutdown {
        Shutdown(self.service.clone())
    }
}

fn connect(model: Model, config: &Arc<Config>, runtime: &Handle) -> (Arc<Plan>, Inboxes) {
    let (client, requests) = sinter_generation::channel(model.codec.clone());
    let (packer, jobs) = std::sync::mpsc::channel();
    let shared = Arc::new(Shared::new(model, config.clone()));
    // The index for schemas is built while the weights load, and not in the time of a request.
    let own = shared.clone();
    runtime.spawn_blocking(move || own.model.output.is_none() && own.model.grammars().is_ok());
    (Arc::new(Plan { shared, client, packer }), Inboxes { requests, jobs })
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shutdown().begin();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shutdown {
    /// Closes the port. Requests that were accepted, queued ones included, are still answered.
    pub fn begin(&self) {
        self.0.draining.send_replace(true);
    }

    /// Whether the server has an engine, and so may have requests to finish.
    pub fn is_serving(&self) -> bool {
        self.0.has_served.load(Ordering::Relaxed)
    }

    #[doc(hidden)]
    pub fn has_begun(&self) -> bool {
        *self.0.draining.borrow()
    }
}
