//! `sinter-run serve`: an HTTP server for one plan or several.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};
use sinter_plan::serving::IMAGE_BODY_BYTES;
use sinter_runtime::Limits;
use sinter_server::{Config, Listener, Model, Worker};
use sinter_text::read_text_file;

use crate::load::{Opened, PlanArguments};
use crate::note;
use crate::sampling::SamplingArguments;
use crate::supervisor::{self, Supervisor};
use crate::template::TemplateArguments;

/// A server that takes llama-server's place must not lose the key that it was given.
const KEY_VARIABLES: [&str; 3] = ["SINTER_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY"];
const KEY_FILE_VARIABLE: &str = "LLAMA_ARG_API_KEY_FILE";
const LOG_BACKLOG: usize = 1024;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    plan: PlanArguments,
    /// Further plans; a request then chooses one by its `model`
    #[arg(value_name = "PLAN")]
    more_plans: Vec<PathBuf>,
    /// The address to listen on; 0.0.0.0 is every one
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Keys that clients must send, separated by commas; also $SINTER_API_KEY or $LLAMA_API_KEY
    #[arg(long, value_name = "KEY")]
    api_key: Vec<String>,
    /// A file with one key on each line; also $LLAMA_ARG_API_KEY_FILE
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,
    /// Let web pages from this origin call the server; repeatable, and * is every one
    #[arg(long, alias = "cors-origins", value_name = "ORIGIN", value_delimiter = ',')]
    cors_origin: Vec<String>,
    /// The model's names, separated by commas; with several plans, give it once for each [default: the plan's file name, without its extension]
    #[arg(short, long, value_name = "NAME")]
    alias: Vec<String>,
    #[command(flatten)]
    template: TemplateArguments,
    /// Most tokens in any answer; -1 goes on to an end token or a full context
    #[arg(short = 'n', long, alias = "predict", value_name = "N", default_value_t = -1, value_parser = clap::value_parser!(i32).range(-2..))]
    n_predict: i32,
    /// A larger request body gets a 413 [default: 8 MiB, or 32 MiB where a plan takes images]
    #[arg(long, value_name = "N")]
    max_body_bytes: Option<usize>,
    /// Sequences that may wait for a slot; further requests get a 429
    #[arg(long, value_name = "N", default_value_t = Config::default().max_queue)]
    max_queue: u32,
    /// Copies of sliding or recurrent state to keep for each slot, in host memory, for prefix reuse
    /// [default: 3, within 8 GiB in all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=64))]
    ctx_checkpoints: Option<u32>,
    /// Close a connection that sends no request, or takes none of its reply, for this long
    #[arg(long, alias = "timeout", value_name = "SECONDS", default_value_t = Config::default().idle_timeout.as_secs(), value_parser = clap::value_parser!(u64).range(1..=86_400))]
    idle_timeout: u64,
    /// Serve no chat page at /
    #[arg(long, alias = "no-ui", overrides_with_all = ["no_webui", "webui"])]
    no_webui: bool,
    #[arg(long, alias = "ui", overrides_with_all = ["no_webui", "webui"], hide = true)]
    webui: bool,
    /// Refuse requests for /slots
    #[arg(long, overrides_with_all = ["no_slots", "slots"])]
    no_slots: bool,
    #[arg(long, overrides_with_all = ["no_slots", "slots"], hide = true)]
    slots: bool,
    /// Write no line for each request
    #[arg(long)]
    log_disable: bool,
    #[command(flatten)]
    sampling: SamplingArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let paths: Vec<&Path> =
        [arguments.plan.path()].into_iter().chain(arguments.more_plans.iter().map(AsRef::as_ref)).collect();
    let plans =
        paths.iter().map(|path| arguments.plan.open_for_every_sequence(path)).collect::<Result<Vec<_>>>()?;
    ensure!(
        arguments.alias.is_empty() || arguments.alias.len() == plans.len(),
        "--alias must be given once for each plan, or not at all"
    );

    // A reader of standard error that falls behind must cost lines, not requests.
    let (log, lines) = mpsc::sync_channel(LOG_BACKLOG);
    thread::Builder::new().name("sinter-log".into()).spawn(move || lines.into_iter().for_each(note))?;
    let config = arguments.config(&log, plans.iter().any(|opened| opened.plan.takes_images()))?;
    check_memory(&plans, &config)?;
    let models = plans.iter().enumerate().map(|(index, opened)| arguments.model(index, opened));
    let models = models.collect::<Result<Vec<_>>>()?;
    let names: Vec<String> = models.iter().map(|model| model.name.clone()).collect();

    let signals = supervisor::signals()?;
    let (listener, workers) = Listener::open(arguments.address(), models, config.clone())?;
    let mut supervisor = Supervisor::new(signals, listener.shutdown(), log)?;
    if config.api_keys.is_empty() && !listener.address().ip().is_loopback() {
        note("warning: there is no API key, so anyone who can reach this port can use the model");
    }

    let start_one = |(index, (opened, worker)): (usize, (Opened, Worker))| {
        let name = &names[index];
        let started = start(&mut supervisor, index, opened, worker);
        let settings =
            if paths.len() > 1 { started.with_context(|| format!("cannot serve {name}")) } else { started }?;
        Ok(format!("serving {name} on http://{} {settings}", listener.address()))
    };
    match plans.into_iter().zip(workers).enumerate().map(start_one).collect::<Result<Vec<_>>>() {
        Ok(lines) => {
            note(lines.join("\n"));
            if let Err(error) = tell_systemd_of_readiness() {
                note(format_args!("warning: cannot reach $NOTIFY_SOCKET: {error}"));
            }
        }
        Err(error) => supervisor.fail(error),
    }

    supervisor.run(|supervisor, index| {
        let mut reload = || -> Result<_> {
            let opened = arguments.plan.open_for_every_sequence(paths[index])?;
            check_memory(std::slice::from_ref(&opened), &config)?;
            let model = arguments.model(index, &opened)?;
            start(supervisor, index, opened, listener.successor(model))
        };
        let (outcome, name) = (reload(), &names[index]);
        supervisor.log(match outcome {
            Ok(settings) => format!("reloaded {name} {settings}"),
            Err(error) => format!("error: cannot reload {name}, so its old plan keeps serving: {error:#}"),
        });
    })
}

fn check_memory(plans: &[Opened], config: &Config) -> Result<()> {
    let capacities = plans.iter().map(|opened| Ok((&opened.plan, opened.options.capacity(&opened.plan)?)));
    Ok(sinter_server::check_memory(&capacities.collect::<Result<Vec<_>>>()?, config)?)
}

/// Gives the settings that it runs with, for the log.
fn start(supervisor: &mut Supervisor, index: usize, opened: Opened, worker: Worker) -> Result<String> {
    let Limits { context, sequences, step_tokens: batch_size } = opened.limits;
    if sequences > batch_size {
        note(format_args!(
            "warning: only {batch_size} of the {sequences} sequences (-np) fit in a batch; compile with a larger -ub"
        ));
    }
    let threads = supervisor.start(index, opened, worker)?;
    Ok(format!("(-c {context} -np {} -t {threads})", sequences.min(batch_size)))
}

/// With `Type=notify`, `systemctl start` returns once requests are taken.
fn tell_systemd_of_readiness() -> io::Result<()> {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_encoded_bytes() {
        [b'@', rest @ ..] => SocketAddr::from_abstract_name(rest),
        _ => SocketAddr::from_pathname(name),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}

impl Arguments {
    fn config(&self, log: &mpsc::SyncSender<String>, takes_images: bool) -> Result<Config> {
        let mut config = Config::default();
        config.api_keys = self.keys()?;
        config.cors_origins = self.cors_origin.iter().map(|origin| origin.trim().into()).collect();
        config.chat_page = !self.no_webui;
        config.shows_slots = !self.no_slots;
        let usual_body_bytes = if takes_images { IMAGE_BODY_BYTES } else { config.max_body_bytes };
        config.max_body_bytes = self.max_body_bytes.unwrap_or(usual_body_bytes);
        config.max_queue = self.max_queue;
        if let Some(count) = self.ctx_checkpoints {
            (config.checkpoints, config.checkpoint_budget_bytes) = (count, u64::MAX);
        }
        config.idle_timeout = Duration::from_secs(self.idle_timeout);
        config.max_tokens = self.n_predict.try_into().ok();
        config.template_variables = self.template.variables();
        config.effort = self.template.effort();
        config.log = (!self.log_disable).then(|| log.clone());
        Ok(config)
    }

    /// For the plan with this index on the command line.
    fn model(&self, index: usize, opened: &Opened) -> Result<Model> {
        let codec = self.template.codec(&opened.plan, opened.plan.pooling().is_none())?;
        let sampling = self.sampling.settings(&codec, opened.limits.context)?;
        let mut model = Model::new(&opened.plan, codec, opened.limits);
        model.sampling = Some(sampling);
        let mut names =
            self.alias.get(index).into_iter().flat_map(|list| list.split(',')).map(|name| name.trim().into());
        (model.name, model.aliases) = (names.next().unwrap_or(model.name), names.collect());
        Ok(model)
    }

    fn address(&self) -> String {
        let host = self.host.trim_matches(['[', ']']);
        if host.contains(':') { format!("[{host}]:{}", self.port) } else { format!("{host}:{}", self.port) }
    }

    /// A source that is there but empty is an error, never an open server.
    fn keys(&self) -> Result<Vec<String>> {
        let variables =
            KEY_VARIABLES.iter().filter_map(env::var_os).map(|list| list.to_string_lossy().into_owned());
        let lists: Vec<String> = self.api_key.iter().cloned().chain(variables).collect();
        let mut keys: Vec<String> =
            lists.iter().flat_map(|list| list.split(',')).map(|key| key.trim().into()).collect();
        let inherited = env::var_os(KEY_FILE_VARIABLE);
        ensure!(
            inherited.as_ref().is_none_or(|file| !file.is_empty()),
            "{KEY_FILE_VARIABLE} is set, but names no file"
        );
        for file in self.api_key_file.iter().cloned().chain(inherited.map(PathBuf::from)) {
            let (text, before) = (read_text_file(&file)?, keys.len());
            keys.extend(
                text.lines()
                    .map(str::trim)
                    .filter(|line| !line.is_empty() && !line.starts_with('#'))
                    .map(String::from),
            );
            ensure!(keys.len() > before, "{} has no keys", file.display());
        }
        Ok(keys)
    }
}
