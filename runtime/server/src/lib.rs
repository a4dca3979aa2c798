//! A server for Sinter plans, with the APIs of OpenAI, Anthropic and llama-server.
//!
//! ```text
//! http                 connections, keys, limits       a thread of its own
//!  -> api                each protocol's JSON            a small pool, since templates and schemas can be slow
//!   -> sinter-chat        prompts and grammars            the same pool
//!    -> sinter-generation  batching, KV pool, sampling     the thread that calls `Server::run`
//! ```
//!
//! ```no_run
//! use sinter_runtime::{Engine, Options, PlanFile};
//! use sinter_server::{Codec, Config, Model, Server};
//!
//! let plan = PlanFile::open("model.plan")?;
//! let model = Model::new(&plan, Codec::load(plan.text())?, plan.limits());
//! let server = Server::start("127.0.0.1:8080", model, Config::default())?;
//! server.run(&mut Engine::load(&plan, &Options::default())?, || println!("ready"))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod api;
mod config;
mod error;
mod http;
mod keys;
mod listener;
mod memory;
mod metrics;
mod model;
mod packer;
mod plans;
mod server;
mod service;
mod shared;
mod tasks;
mod worker;

pub use config::Config;
pub use error::Error;
#[doc(hidden)]
pub use listener::Listener;
pub use listener::Shutdown;
#[doc(hidden)]
pub use memory::check_memory;
pub use model::Model;
pub use server::Server;
pub use sinter_text::{ChatTemplate, Codec, SamplerSettings};
#[doc(hidden)]
pub use worker::Worker;
