//! The web UI: a server of a JSON API over the queue, and of the pages that use it.

mod api;
mod app;
mod assets;
mod dataset;
mod guard;
mod models;
mod receive;
mod reply;
mod roots;
mod send;
mod token;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use app::App;
use axum::{Router, middleware};
use guard::Guard;
use url::Url;

use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::queue::Queue;

pub const USUAL_PORT: u16 = 8750;
/// Between two looks at the queue.
const PAUSE: Duration = Duration::from_millis(200);
/// Requests that are worked on at once.
const THREADS: usize = 48;

pub struct Address {
    pub host: String,
    pub port: u16,
    /// What the browser sees, behind a proxy.
    pub public_url: Option<Url>,
}

pub struct Server {
    app: Arc<App>,
    guard: Arc<Guard>,
    listener: TcpListener,
    bound: SocketAddr,
    public_url: Option<Url>,
}

impl Server {
    pub fn listen(queue: Queue, Address { host, port, mut public_url }: Address) -> Result<Self> {
        if let Some(url) = &mut public_url {
            if !["http", "https"].contains(&url.scheme()) || url.query().or(url.fragment()).is_some() {
                return Err(Error::input(format!(
                    "--public_url is {url}, but must be an address such as https://example.org/lorakiln/."
                )));
            }
            url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
        }
        let refusal = |cause: io::Error| {
            Error::input(match cause.kind() {
                io::ErrorKind::AddrInUse => {
                    format!(
                        "Port {port} is taken, perhaps by another `lorakiln ui`. Use that one, or give another --port."
                    )
                }
                _ => format!("lorakiln cannot listen on {host}, port {port}: {cause}. Check --host and --port."),
            })
        };
        let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).map_err(refusal)?;
        let bound = listener.local_addr().map_err(refusal)?;
        let guard = Guard::new(token::of_workspace(&queue.workspace)?, &host, bound, public_url.as_ref());
        Ok(Self { app: App::new(queue).into(), guard: guard.into(), listener, bound, public_url })
    }

    pub fn is_open_to_others(&self) -> bool {
        !self.bound.ip().is_loopback()
    }

    fn local_url(&self) -> String {
        let ip = match self.bound.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        format!("http://{}/", SocketAddr::new(ip, self.bound.port()))
    }

    /// With the token.
    pub fn url(&self) -> String {
        let start = self.public_url.as_ref().map_or_else(|| self.local_url(), Url::to_string);
        format!("{start}?token={}", self.guard.token())
    }

    /// Where there is none, the user has the printed address.
    pub fn open_browser(&self) {
        // Other users can read a program's arguments, so these hold a token that works only once.
        let url = format!("{}?token={}", self.local_url(), self.guard.token_for_one_use());
        let _ = thread::Builder::new().spawn(move || webbrowser::open(&url));
    }

    /// It returns only if it fails. Jobs go on when it ends.
    pub fn serve(self, progress: &dyn Progress) -> Result<()> {
        let failure = |cause| Error::Run(format!("The server has failed: {cause}."));
        let pages = assets::routes().nest("/api/v1", api::routes(self.app.clone()));
        // The guard is outside the routes, since it takes a proxy's prefix off the path.
        let guarded =
            Router::new().fallback_service(pages).layer(middleware::from_fn_with_state(self.guard, guard::admit));
        return_freed_memory();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).max_blocking_threads(THREADS).enable_all().build().map_err(failure)?;
        self.listener.set_nonblocking(true).map_err(failure)?;
        let server =
            runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(self.listener)?, guarded).await });

        let mut last_warning = None;
        while !server.is_finished() {
            let warning = self.app.queue.start_due().err().map(|error| error.to_string());
            if let Some(warning) = warning.as_ref().filter(|_| warning != last_warning) {
                progress.warn(warning);
            }
            last_warning = warning;
            thread::sleep(PAUSE);
        }
        runtime.block_on(server).unwrap_or_else(|cause| Err(cause.into())).map_err(failure)
    }
}

/// glibc would keep the size of a large request for each thread that ever had one.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only tunes later allocations.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 18);
    }
}
